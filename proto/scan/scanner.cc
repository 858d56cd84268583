#include "proto/scan/scanner.h"

#include "proto/scan/memory_use.h"
#include "proto/scan/process_scan.h"
#include "proto/scan/profile_merge.h"

namespace planetrace::report {

size_t MaxKeptOfEach(size_t processes) {
  constexpr size_t kMaxKeptInAll = 1'500'000;
  return std::clamp<size_t>(kMaxKeptInAll / std::max<size_t>(processes, 1), 16, kMaxKeptPerProcess);
}

Scanner::Scanner(HostStreams& streams, const Options& options, Profile& profile)
    : streams_(streams), options_(options), profile_(profile) {}

void Scanner::ScanProcess(int host, const v1::Process& record, ProcessProfile& process) {
  profile_.faults.BeginStream(process.host, process.label, options_.selected);
  EventStream stream(streams_, host, record.id(), profile_.skipped_ns);
  if (options_.decodes_ahead) stream.DecodeAhead();
  ProcessScan(profile_, process, decoder_, attribution_, code_, options_.max_kept,
              options_.keeps_latest)
      .Run(record, stream);
}

void Scanner::Merge(Scanner& later, std::span<ProcessProfile> processes) {
  code_.Merge(later.code_, MergeProfile(later.profile_, processes, profile_));
}

std::vector<MemorySeries> Scanner::ScanHost(int host, int profile_host) {
  profile_.faults.BeginStream(profile_host, "", options_.selected);
  EventStream stream(streams_, host, 0, profile_.skipped_ns);
  MemoryUse memory(options_.selected);
  while (const Event* event = stream.Next()) {
    if (event->track->line.kind == LineKind::kFaults) profile_.faults.Add(*event);
    if (event->track->line.kind == LineKind::kCounters) memory.AddCounter(*event);
  }
  return memory.Finish();
}

}  // namespace planetrace::report
