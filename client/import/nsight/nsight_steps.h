// Finds a process's steps among its NVTX ranges, where it marks none outright.
//
// Ranges named like "step 12" whose numbers count up are steps, and so are those named just
// "iteration" or "train_step". A bare "step" is not: that is as often the optimizer's call. Of
// several such series, the one that covers the most time counts, so a loop inside the step does
// not.
#pragma once

#include <map>
#include <tuple>

#include "client/import/nsight/nsight_trace.h"

namespace planetrace {

class NsightSteps {
 public:
  // Takes any range, in any order.
  void Add(const TracePlace& place, int64_t start_ns, int64_t end_ns, absl::string_view name);
  // That process marks its steps itself.
  void NoteMarker(int process) { marked_.insert(process); }

  absl::Status Write(NsightTrace& trace);

 private:
  struct Range {
    int64_t start_ns = 0;
    int64_t end_ns = 0;
    std::optional<int64_t> number;
  };
  using SeriesKey = std::tuple<int, int64_t, std::string>;  // Process, thread, and name's letters.

  // How much time they cover, or 0 if they are no steps. It sorts them.
  static int64_t TimeAsSteps(std::vector<Range>& ranges);

  std::map<SeriesKey, std::vector<Range>> series_;
  size_t range_count_ = 0;
  absl::flat_hash_set<int> marked_;
};

}  // namespace planetrace
