// A daemon reports twice a second, and most of a report says again who its processes are. From a
// thousand hosts that would outweigh the summaries. So in a Read of a summary, a report whose host
// differs from the one before only in its counts is short: its host has no name and no status, and
// its processes have only their ids, events, samples and drops.
#pragma once

#include <string>

#include "proto/profiler.pb.h"

namespace planetrace {

// For the reports of one Read. The first is whole, and so is the first that says `finished`.
class ReportShortener {
 public:
  void Shorten(v1::CaptureReport& report);

 private:
  std::string last_without_counts_;
};

// Makes `known` what the daemon's report was before it was shortened, if it was.
void UpdateReport(const v1::CaptureReport& arrived, v1::CaptureReport& known);

}  // namespace planetrace
