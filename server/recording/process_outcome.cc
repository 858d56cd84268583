#include "server/recording/process_outcome.h"

#include "proto/base/outcome.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

constexpr int64_t kLatenessWorthANotePs = kPsPerMs;
constexpr int64_t kLatenessThatIsALossPs = 1000 * kPsPerMs;

uint64_t TallyOf(const abi::Header& header, abi::Tally tally) {
  return header.tallies[static_cast<uint32_t>(tally)];
}

void AddDrops(v1::Process& process, uint64_t count, absl::string_view why) {
  if (count == 0) return;
  process.set_dropped(process.dropped() + count);
  Degrade(process, kPartial, absl::StrCat(Plural(count, "event"), " dropped, because ", why));
}

void AddCount(v1::Process& process, const std::string& key, uint64_t count,
              absl::string_view note) {
  if (count == 0) return;
  (*process.mutable_counts())[key] = count;
  AddNote(process, absl::StrCat(note, ": ", FormatCount(count)));
}

void DescribeLosses(const ProcessFacts& facts, const abi::Header& header, v1::Process& process) {
  const uint64_t dropped = header.dropped;
  const uint64_t by_cupti = std::min(dropped, TallyOf(header, abi::Tally::kCuptiDrops));
  const uint64_t untimed =
      std::min(dropped - by_cupti, TallyOf(header, abi::Tally::kUntimedGpuWork));
  AddDrops(process, dropped - by_cupti - untimed,
           absl::StrCat("the job wrote faster than the daemon could read, or from a signal handler "
                        "in mid-event: give the daemon more CPU, ",
                        facts.buffer_bytes < abi::kMaxBufferBytes ? "raise --buffer-size, " : "",
                        "or record less (--level)"));
  AddDrops(process, by_cupti, "CUPTI ran out of buffers: capture less GPU work at once");
  AddDrops(process, untimed, "CUPTI could not time them: it may need more free GPU memory");
  AddDrops(process, facts.gpu.off_clock,
           "their GPU times fit no clock: another profiler in the job may have set CUPTI's");
  AddDrops(
      process, facts.gpu.unknown_records,
      "they are of a type that this daemon does not know: the job's agent is newer, so upgrade "
      "the daemon");
  if (facts.gpu.unseen_ps > 0) {
    Degrade(
        process, kPartial,
        absl::StrCat("for the first ",
                     FormatNanoseconds(static_cast<double>(facts.gpu.unseen_ps) / 1000),
                     " its GPU ran work that was launched before the capture, which CUPTI cannot "
                     "see, and which is shown as one event"));
  }
  AddCount(process, "device_events_without_gpu", facts.gpu.without_device,
           "device events whose GPU is unknown, which are shown beside their thread");
  AddCount(process, "unjoined_device_events", facts.gpu.unjoined,
           "device events whose launch is unknown, and so have no scopes");
  AddCount(process, "unidentified_collectives", facts.gpu.unidentified_collectives,
           "NCCL kernels with no communicator, since they ran in a graph, began before the capture "
           "or lack the plugin (see `planetrace doctor`)");
  AddCount(process, "gpu_records_without_times",
           TallyOf(header, abi::Tally::kGpuRecordsWithoutTimes),
           "GPU records with no time, as work that has not begun by the stop has");
  AddCount(process, "unknown_gpu_records", TallyOf(header, abi::Tally::kUnknownGpuRecords),
           "CUPTI records of a kind that planetrace does not know");
  AddCount(process, "shortened_texts", TallyOf(header, abi::Tally::kShortenedTexts),
           "names or argument lists that were too long and were shortened");
  if (facts.gpu.has_stepped) {
    AddNote(process, "the wall clock stepped, so GPU events close to that moment may be misplaced");
  }
}

void DescribeStart(const ProcessFacts& facts, const abi::Header& header, const PlaneOutput& output,
                   v1::Process& process) {
  const uint64_t started_ticks = header.started_ticks;
  const int64_t late_ps = output.clock.PsOfTicks(started_ticks) - output.window.start_ps;
  if (started_ticks == 0 || late_ps < kLatenessWorthANotePs) return;
  const std::string late = FormatNanoseconds(static_cast<double>(late_ps) / 1000);
  if (facts.is_latecomer) {
    AddNote(process, absl::StrCat("it appeared ", late, " into the window"));
  } else if (late_ps < kLatenessThatIsALossPs) {
    AddNote(process, absl::StrCat("it began recording ", late, " late"));
  } else {
    Degrade(process, kPartial,
            absl::StrCat("it began recording ", late,
                         " late: it was stopped, starved of CPU or attaching a tracer"));
  }
}

void DescribeEnd(const ProcessFacts& facts, const abi::Header& header, v1::Process& process) {
  using Departure = Agent::Departure;
  const bool has_begun = header.started_ticks != 0;
  if (facts.has_stopped) {
    if (has_begun || facts.is_latecomer) return;
    return Degrade(process, kPartial,
                   "the window was over before it heard of it: capture for longer");
  }
  const char* status = has_begun ? kPartial : kFailed;
  if (facts.departure == Departure::kSentGarbage) {
    Degrade(process, status, "it sent garbage on the agent's socket, so the daemon dropped it");
  } else if (facts.departure == Departure::kNone) {
    Degrade(process, status,
            facts.is_frozen ? "it is stopped by a signal or a debugger: let it go on (kill -CONT)"
                            : "its agent did not answer in time: it may be stopped or starved");
  } else if (!has_begun && facts.left_in_window) {
    Degrade(
        process, kPartial,
        "it ended inside the window before it could join the capture, so any events that it had "
        "are missing");
  } else if (!has_begun) {
    Degrade(process, kSkipped, "it ended before it began to record");
  } else if (header.exited != 0) {
    AddNote(process, "it exited during the capture");
  } else if (facts.departure != Departure::kLivesOn) {
    Degrade(process, kPartial,
            absl::StrCat("it was killed", facts.departure == Departure::kDied ? " or" : ",",
                         " crashed", facts.departure == Departure::kDied ? "" : " or called exec",
                         " during the capture; its events up to then are kept"));
  } else if (header.expects_gpu_work != 0) {
    Degrade(process, kPartial, "it called exec, so its last GPU events are missing");
  } else if (process.status() == kComplete) {
    AddNote(process, "it called exec during the capture");
  }
}

}  // namespace

void DescribeOutcome(const ProcessFacts& facts, const SharedBuffer* buffer,
                     const PlaneOutput& output, v1::Process& process) {
  process.set_events(facts.events);
  AddDrops(process, facts.unspooled, facts.spool_error);
  if (!facts.failure.empty()) return Degrade(process, kFailed, facts.failure);
  if (!facts.corruption.empty()) {
    return Degrade(process, facts.events > 0 ? kPartial : kFailed,
                   absl::StrCat("its shared memory held garbage (", facts.corruption,
                                "), so the daemon dropped it: the job may have a stray write"));
  }
  if (buffer == nullptr) return;
  const abi::Header& header = buffer->untrusted_header();
  for (const auto& [is_loss, text] : buffer->CopyNotes()) {
    is_loss ? Degrade(process, kPartial, text) : AddNote(process, text);
  }
  DescribeLosses(facts, header, process);
  DescribeStart(facts, header, output, process);
  if (!facts.is_final) return;
  DescribeEnd(facts, header, process);
  if (process.events() == 0 && process.status() == kComplete) {
    AddNote(process, "no events: it made no CUDA call, NVTX range or scope in the window");
  }
}

void DescribeOutcome(size_t processes_filtered_out, v1::Host& host) {
  if (host.processes().empty()) {
    if (processes_filtered_out == 0) return Degrade(host, kFailed, kNoProcessesReason);
    return Degrade(host, kSkipped,
                   absl::StrCat("the filter matches none of its ",
                                Plural(processes_filtered_out, "process", "processes")));
  }
  uint64_t events = 0;
  int failed = 0;
  int incomplete = 0;
  const v1::Process* example = nullptr;
  for (const v1::Process& process : host.processes()) {
    events += process.events();
    failed += process.status() == kFailed ? 1 : 0;
    if (process.status() != kFailed && process.status() != kPartial) continue;
    if (incomplete++ == 0) example = &process;
  }
  if (example != nullptr) {
    Degrade(host, failed == host.processes_size() ? kFailed : kPartial,
            absl::StrCat(incomplete, " of ", Plural(host.processes_size(), "process", "processes"),
                         incomplete == 1 ? " is" : " are", " not complete"));
  } else if (events == 0) {
    Degrade(host, kPartial,
            "no events: no process made a CUDA call, NVTX range or scope in the window. Capture "
            "while the job is busy, or add --python or --torch");
  }
}

}  // namespace planetrace
