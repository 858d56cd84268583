#include "proto/summary/summarize.h"

#include <fcntl.h>

#include "proto/base/status.h"
#include "proto/scan/idle_tally.h"
#include "proto/scan/scanner.h"
#include "proto/summary/summary_writer.h"
#include "proto/xplane/compression.h"
#include "proto/xplane/framing.h"

namespace planetrace {
namespace {

using report::ProcessProfile;

constexpr size_t kMaxThreads = 48;
constexpr size_t kMaxSelfTimes = 24;
// The threads that drive a job share this many rows: the fewer ranks there are, the more. Each
// other thread gets a part of that.
constexpr size_t kLeastRows = 48;
constexpr size_t kMostRows = 512;
constexpr size_t kPartForOtherThreads = 8;

void ThinProcess(size_t max_kept, ProcessProfile& process) {
  std::vector<report::ThreadTimeline>& threads = process.threads;
  if (threads.size() > kMaxThreads) {
    std::ranges::stable_sort(threads, std::greater(), [](const report::ThreadTimeline& thread) {
      // The CUDA driver's threads show that a process which spins may be waiting for its GPU.
      return std::tuple(thread.drives_job, thread.name.starts_with("cuda"), thread.rows.size());
    });
    threads.resize(kMaxThreads);
  }
  const size_t rows = std::clamp(max_kept / 4, kLeastRows, kMostRows);
  const size_t drivers = std::ranges::count_if(threads, &report::ThreadTimeline::drives_job);
  for (report::ThreadTimeline& thread : threads) {
    const bool drives = thread.drives_job && process.role != kWorkerRole;
    const size_t limit =
        rows / (drives ? std::min(drivers, kPartForOtherThreads) : kPartForOtherThreads);
    report::ThinRows(thread.rows, limit);
    report::KeepLongestCalls(thread.long_calls, limit / 2);
  }
  for (report::SelfTimes* times : {&process.code_times, &process.scope_times, &process.kernel_times,
                                   &process.gil_holder_times}) {
    times->resize(std::min(times->size(), kMaxSelfTimes));
  }
  if (process.signs.idle_times.size() > kMaxSelfTimes) {
    report::JoinShortestIdleTimes(kMaxSelfTimes, process.signs.idle_times);
  }
}

// There are few, and a death is explained by those just before it.
absl::StatusOr<std::string> FramesOfFaults(const HostStreams::HostStream& stream) {
  ASSIGN_OR_RETURN(const File file, File::Open(stream.path, O_RDONLY));
  std::string frames;
  for (const FrameLocation& frame : stream.frames) {
    if (frame.header.process_id() != 0) continue;
    absl::StatusOr<Chunk> chunk = ReadChunk(file, frame);
    if (!chunk.ok()) continue;  // The scan has warned of it.
    std::erase_if(chunk->runs, [](const Run& run) { return run.line.kind != LineKind::kFaults; });
    if (chunk->RowCount() == 0) continue;
    ASSIGN_OR_RETURN(const std::string faults, EncodeFrame(*chunk, 0, 0));
    frames += faults;
  }
  return frames;
}

// A reader sets the session's origin and length by it, as it would by the chunks.
v1::FrameHeader HeaderOfAll(const HostStreams::HostStream& stream) {
  v1::FrameHeader all;
  all.set_format_version(kSummaryFormatVersion);
  all.set_is_summary(true);
  for (const FrameLocation& frame : stream.frames) {
    const v1::FrameHeader& one = frame.header;
    if (one.rows() == 0) continue;
    all.set_start_ns(all.rows() == 0 ? one.start_ns() : std::min(all.start_ns(), one.start_ns()));
    all.set_end_ns(all.rows() == 0 ? one.end_ns() : std::max(all.end_ns(), one.end_ns()));
    all.set_rows(all.rows() + one.rows());
  }
  return all;
}

}  // namespace

absl::StatusOr<std::string> Summarize(HostStreams& streams, const v1::SummaryOptions& options,
                                      absl::FunctionRef<bool()> is_cancelled) {
  const size_t max_kept = std::clamp<size_t>(options.max_kept(), report::MaxKeptOfEach(SIZE_MAX),
                                             report::MaxKeptOfEach(1));
  const auto profile = std::make_unique<report::Profile>();
  // Rows are thinned here too, but only so far as to bound the memory for one process.
  report::Scanner scanner(streams,
                          {.selected = {0, kTimelineNs * 1000},
                           .idle_threads = true,
                           .max_kept = max_kept,
                           .max_rows = report::MaxKeptOfEach(1),
                           .decodes_ahead = false,
                           .keeps_latest = true},
                          *profile);
  report::SummaryWriter writer(*profile, streams.origin_ns());
  const int64_t history_ns = std::clamp(options.history_until_ns(), streams.origin_ns(),
                                        streams.origin_ns() + kTimelineNs) -
                             streams.origin_ns();
  for (const v1::Process& record : streams.host(0).processes()) {
    if (is_cancelled()) return absl::CancelledError("the capture was released");
    ProcessProfile process{.pid = record.pid(),
                           .rank = record.rank(),
                           .role = record.role(),
                           .no_agent = record.no_agent(),
                           .dropped = record.dropped(),
                           .history_until_ps = history_ns * 1000};
    scanner.ScanProcess(0, record, process);
    ThinProcess(max_kept, process);
    writer.AddProcess(record.id(), std::move(process), std::exchange(profile->faults, {}));
  }
  writer.AddCards(scanner.ScanHost(0, 0));
  for (const std::string& warning : streams.manifest().warnings()) {
    writer.summary().add_warnings(warning);
  }
  ASSIGN_OR_RETURN(const std::string packed, Compress(writer.summary().SerializeAsString()));
  ASSIGN_OR_RETURN(const std::string faults, FramesOfFaults(streams.stream(0)));
  return FrameOf(HeaderOfAll(streams.stream(0)), packed) + faults;
}

}  // namespace planetrace
