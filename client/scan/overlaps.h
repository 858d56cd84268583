// Notes how each communication kernel lies beside the computing of its GPU. One that ends under a
// running kernel kept nobody waiting. Otherwise the GPU waited for it from its last kernel's end
// on.
#pragma once

#include <cstdint>
#include <functional>
#include <queue>
#include <vector>

namespace planetrace::report {

// The kernels of one GPU must be added in the order of their starts.
class Overlaps {
 public:
  void AddCommunication(int64_t end_ps, size_t max_kept) {
    if (ends_.size() + open_.size() < max_kept) open_.push(end_ps);
  }
  void AddWork(int64_t start_ps, int64_t end_ps) {
    if (!open_.empty()) CloseUntil(start_ps);
    work_until_ps_ = std::max(work_until_ps_, end_ps);
  }
  void Finish() { CloseUntil(INT64_MAX); }

  // For the communication kernel that ends at `end_ps`: when the other kernels and copies that
  // began before then were over. INT64_MIN if there were none.
  int64_t WorkUntilPs(int64_t end_ps) const;

 private:
  void CloseUntil(int64_t now_ps);

  std::priority_queue<int64_t, std::vector<int64_t>, std::greater<>> open_;
  std::vector<std::pair<int64_t, int64_t>> ends_;  // Each end, with its WorkUntilPs.
  int64_t work_until_ps_ = INT64_MIN;
};

}  // namespace planetrace::report
