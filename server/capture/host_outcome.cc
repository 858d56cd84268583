#include "server/capture/host_outcome.h"

#include "proto/base/outcome.h"
#include "proto/base/units.h"

namespace planetrace {

v1::Host NewHostReport(const std::string& name, const std::string& pod) {
  v1::Host host;
  host.set_name(name);
  host.set_pod(pod);
  host.set_version(PLANETRACE_VERSION);
  host.set_status(kComplete);
  return host;
}

void FailProcessesWithoutSamples(v1::Host& host) {
  for (v1::Process& process : *host.mutable_processes()) {
    if (process.samples() != 0 || process.status() == kSkipped) continue;
    if (process.reason().empty()) {
      process.set_reason("it gave no stack in time: it may be frozen, or starved of CPU");
    }
    process.set_status(kFailed);
  }
}

void DescribeHostOutcome(size_t processes_filtered_out, v1::Host& host) {
  if (host.processes().empty()) {
    if (processes_filtered_out == 0) return Degrade(host, kFailed, kNoProcessesReason);
    return Degrade(host, kSkipped,
                   absl::StrCat("the filter matches none of its ",
                                Plural(processes_filtered_out, "process", "processes")));
  }
  uint64_t events = 0;
  int failed = 0;
  int incomplete = 0;
  for (const v1::Process& process : host.processes()) {
    events += process.events() + process.samples();
    failed += process.status() == kFailed ? 1 : 0;
    incomplete += process.status() == kFailed || process.status() == kPartial ? 1 : 0;
  }
  if (incomplete != 0) {
    Degrade(host, failed == host.processes_size() ? kFailed : kPartial,
            absl::StrCat(incomplete, " of ", Plural(host.processes_size(), "process", "processes"),
                         incomplete == 1 ? " is" : " are", " not complete"));
  } else if (events == 0) {
    Degrade(host, kPartial,
            "no events: no process made a step, CUDA call, NVTX range or scope in the window, and "
            "there are no stack samples. Capture while the job is busy, and without --no-samples");
  }
}

}  // namespace planetrace
