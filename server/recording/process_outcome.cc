#include "server/recording/process_outcome.h"

#include "proto/base/exit_text.h"
#include "proto/base/outcome.h"
#include "proto/base/text.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

constexpr int64_t kLatenessWorthANoteNs = kNsPerMs;
constexpr uint64_t kSamplesPerTornWorthANote = 100;

uint64_t CountOf(const ProcessFacts& facts, Irregularity kind) {
  const auto found = facts.irregular.find(kind);
  return found == facts.irregular.end() ? 0 : found->second;
}

uint64_t TallyOf(const abi::Header& account, abi::Tally tally) {
  return account.tallies[static_cast<uint32_t>(tally)];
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

void DescribeLosses(const ProcessFacts& facts, const abi::Header& account, v1::Process& process) {
  const uint64_t dropped = account.dropped;
  const uint64_t by_cupti = std::min(dropped, TallyOf(account, abi::Tally::kCuptiDrops));
  const uint64_t untimed =
      std::min(dropped - by_cupti, TallyOf(account, abi::Tally::kUntimedGpuWork));
  const char* larger_buffer = facts.shares_buffer
                                  ? "raise --buffer-size in the capture that begins first, "
                                  : "raise --buffer-size, ";
  AddDrops(process, dropped - by_cupti - untimed,
           absl::StrCat("the job wrote faster than the daemon could read, or from a signal handler "
                        "in mid-event: give the daemon more CPU, ",
                        facts.buffer_bytes < abi::kMaxBufferBytes ? larger_buffer : "",
                        "or record less (--level)"));
  AddDrops(process, by_cupti, "CUPTI ran out of buffers: capture less GPU work at once");
  AddDrops(process, untimed, "CUPTI could not time them: it may need more free GPU memory");
  AddDrops(process, CountOf(facts, Irregularity::kOffClock),
           "their GPU times fit no clock: another profiler in the job may have set CUPTI's");
  AddDrops(
      process, CountOf(facts, Irregularity::kUnknownRecord),
      "they are of a type that this daemon does not know: the job's agent is newer, so upgrade "
      "the daemon");
  if (CountOf(facts, Irregularity::kTooManyOpen) != 0) {
    Degrade(
        process, kPartial,
        "it had too many scopes, calls or ranges open at once, so they end early or are missing: "
        "end those that the job leaves open");
  }
  if (facts.unseen_gpu_ns > 0) {
    Degrade(
        process, kPartial,
        absl::StrCat("for the first ", FormatNanoseconds(static_cast<double>(facts.unseen_gpu_ns)),
                     " its GPU ran work that was launched before the capture, which CUPTI cannot "
                     "see, and which is shown as one event"));
  }
  AddCount(process, "device_events_without_gpu", CountOf(facts, Irregularity::kWithoutDevice),
           "device events whose GPU is unknown, which are shown beside their thread");
  AddCount(process, "unjoined_device_events", CountOf(facts, Irregularity::kUnjoined),
           "device events whose launch is unknown, and so have no scopes");
  AddCount(process, "unidentified_collectives",
           CountOf(facts, Irregularity::kUnidentifiedCollective),
           "NCCL kernels with no communicator, since they ran in a graph, began before the capture "
           "or lack the plugin (see `planetrace doctor`)");
  AddCount(process, "gpu_records_without_times",
           TallyOf(account, abi::Tally::kGpuRecordsWithoutTimes),
           "GPU records with no time, as work that has not begun by the stop has");
  AddCount(process, "unknown_gpu_records", TallyOf(account, abi::Tally::kUnknownGpuRecords),
           "CUPTI records of a kind that planetrace does not know");
  AddCount(process, "shortened_texts", TallyOf(account, abi::Tally::kShortenedTexts),
           "names or argument lists that were too long and were shortened");
  if (CountOf(facts, Irregularity::kClockStep) != 0) {
    AddNote(process, "the wall clock stepped, so GPU events close to that moment may be misplaced");
  }
}

void DescribeNotes(const abi::Header& account, v1::Process& process,
                   bool losses_are_remarks = false) {
  for (const abi::Note& note : account.notes) {
    const abi::NoteKind kind = note.kind;
    if (kind != abi::NoteKind::kRemark && kind != abi::NoteKind::kLoss) continue;
    const std::string copy(note.text, sizeof note.text);
    const std::string text = ValidUtf8(copy.substr(0, copy.find('\0')));
    kind == abi::NoteKind::kLoss && !losses_are_remarks ? Degrade(process, kPartial, text)
                                                        : AddNote(process, text);
  }
  if (account.notes_taken > abi::kNoteSlots && !losses_are_remarks) {
    Degrade(process, kPartial,
            "it had more losses to report than there is room for: mend those that are shown, and "
            "capture again");
  }
}

void DescribeStart(const ProcessFacts& facts, v1::Process& process) {
  if (facts.has_other_size) {
    AddNote(process, absl::StrCat("its buffer has ", FormatBytes(facts.buffer_bytes),
                                  " and not the --buffer-size, because ",
                                  facts.shares_buffer ? "an earlier capture set it up"
                                                      : "the daemon's --buffer-budget is short"));
  }
  if (facts.was_full_before) {
    AddNote(process,
            "its buffer ran full before the window opened, so an event from that time may be "
            "missing, or be shown as open although it had ended");
  }
  if (facts.opens_in_past || facts.late_ns < kLatenessWorthANoteNs) return;
  const std::string late = FormatNanoseconds(static_cast<double>(facts.late_ns));
  if (facts.is_latecomer) {
    AddNote(process, absl::StrCat("it appeared ", late, " into the window"));
  } else if (facts.late_ns < kLatenessLimitNs) {
    AddNote(process, absl::StrCat("it began recording ", late, " late"));
  } else {
    Degrade(process, kPartial,
            absl::StrCat("it began recording ", late,
                         " late: it was stopped, starved of CPU or attaching a tracer"));
  }
}

void DescribeEnd(const ProcessFacts& facts, const abi::Header& account, v1::Process& process) {
  using Departure = Agent::Departure;
  const bool has_begun = facts.has_begun || facts.opens_in_past;
  const bool is_status_known = IsStatusKnown(process.exit());
  const std::string how = is_status_known ? "it " + StatusText(process) : "it ended";
  if (!process.exit().exception().empty()) AddNote(process, "it " + ExitText(process));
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
    Degrade(process, kPartial,
            absl::StrCat(how,
                         " inside the window before it could join the capture, so any events that "
                         "it had are missing"));
  } else if (!has_begun) {
    Degrade(process, kSkipped, how + " before it began to record");
  } else if (account.exited != 0) {
    AddNote(process, (is_status_known ? how : "it exited") + " during the capture");
  } else if (is_status_known) {
    Degrade(process, kPartial, how + " during the capture; its events up to then are kept");
  } else if (facts.departure != Departure::kLivesOn) {
    Degrade(process, kPartial,
            absl::StrCat(
                "it was killed", facts.departure == Departure::kDied ? " or" : ",", " crashed",
                facts.departure == Departure::kDied ? "" : " or called exec",
                " during the capture, and the kernel did not tell the daemon which; its events "
                "up to then are kept"));
  } else if (facts.traces_gpu) {
    Degrade(process, kPartial, "it called exec, so its last GPU events are missing");
  } else if (process.status() == kComplete) {
    AddNote(process, "it called exec during the capture");
  }
}

}  // namespace

void DescribeSamples(const ProcessFacts& facts, v1::Process& process) {
  process.set_samples(facts.samples);
  if (facts.unspooled_samples != 0) {
    Degrade(process, kPartial,
            absl::StrCat(Plural(facts.unspooled_samples, "stack sample"), " dropped, because ",
                         facts.spool_error));
  }
  if (const uint64_t torn = CountOf(facts, Irregularity::kTornSample); torn != 0) {
    (*process.mutable_counts())["torn_samples"] = torn;
    if (torn * kSamplesPerTornWorthANote > facts.samples) {
      AddNote(process, absl::StrCat(Plural(torn, "stack sample"),
                                    " left out, because the stack changed while it was read"));
    }
  }
  AddCount(process, "gaps_in_samples", CountOf(facts, Irregularity::kMissedTicks),
           "gaps in the stack samples, while events had filled the buffer");
}

void DescribeOutcome(const ProcessFacts& facts, const abi::Header* account, v1::Process& process) {
  process.set_events(facts.events);
  AddDrops(process, facts.unspooled, facts.spool_error);
  DescribeSamples(facts, process);
  if (!facts.failure.empty()) return Degrade(process, kFailed, facts.failure);
  if (!facts.corruption.empty()) {
    return Degrade(process, facts.events > 0 ? kPartial : kFailed,
                   absl::StrCat("its shared memory held garbage (", facts.corruption,
                                "), so the daemon dropped it: the job may have a stray write"));
  }
  if (account == nullptr) return;
  if (facts.is_standing) {
    // What it lost weeks ago says nothing of a window that someone asks for now.
    process.set_dropped(process.dropped() + account->dropped +
                        CountOf(facts, Irregularity::kUnknownRecord));
    if (facts.is_final) DescribeNotes(*account, process, /*losses_are_remarks=*/true);
    if (facts.is_final) DescribeEnd(facts, *account, process);
    return;
  }
  DescribeNotes(*account, process);
  if (facts.is_brief) {
    if (facts.is_final && facts.samples == 0 && !facts.has_stopped) {
      DescribeEnd(facts, *account, process);
    }
    return;
  }
  DescribeLosses(facts, *account, process);
  DescribeStart(facts, process);
  if (!facts.is_final) return;
  DescribeEnd(facts, *account, process);
  if (process.events() == 0 && process.samples() == 0 && !facts.opens_in_past &&
      process.status() == kComplete) {
    AddNote(process, "no events: it made no CUDA call, NVTX range or scope in the window");
  }
}

}  // namespace planetrace
