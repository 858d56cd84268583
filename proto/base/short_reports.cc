#include "proto/base/short_reports.h"

#include <algorithm>
#include <utility>

namespace planetrace {
namespace {

void CopyProcessCounts(const v1::Process& from, v1::Process& to) {
  to.set_events(from.events());
  to.set_samples(from.samples());
  to.set_dropped(from.dropped());
}

}  // namespace

void ReportShortener::Shorten(v1::CaptureReport& report) {
  v1::CaptureReport rest;
  rest.set_finished(report.finished());
  *rest.mutable_host() = report.host();
  v1::Host counts;
  for (v1::Process& process : *rest.mutable_host()->mutable_processes()) {
    v1::Process& counted = *counts.add_processes();
    counted.set_id(process.id());
    CopyProcessCounts(process, counted);
    CopyProcessCounts(v1::Process::default_instance(), process);
    process.clear_counts();  // They matter only once the capture has finished.
  }
  const std::string before = std::exchange(last_without_counts_, rest.SerializeAsString());
  if (before == last_without_counts_) *report.mutable_host() = std::move(counts);
}

void UpdateReport(const v1::CaptureReport& arrived, v1::CaptureReport& known) {
  const v1::Host& counts = arrived.host();
  v1::Host host = std::move(*known.mutable_host());
  known = arrived;
  if (!counts.name().empty() || !counts.status().empty()) return;
  for (int i = 0; i < std::min(counts.processes_size(), host.processes_size()); ++i) {
    CopyProcessCounts(counts.processes(i), *host.mutable_processes(i));
  }
  *known.mutable_host() = std::move(host);
}

}  // namespace planetrace
