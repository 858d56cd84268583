// Notes for how much of each communication kernel its GPU computed nothing, and when the GPU ran no
// kernel at all.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <queue>
#include <vector>

#include "proto/analysis/interval.h"

namespace planetrace::report {

struct Exposure {
  int64_t end_ps = 0;  // Of the communication kernel.
  // The time in it with no other kernel. The brief gaps between one kernel and the next are left
  // out.
  int64_t idle_ps = 0;
  int64_t work_until_ps = INT64_MIN;  // The end of the kernels that began before it ended.
};

// The kernels of one GPU must be added in the order of their starts.
class Overlaps {
 public:
  Overlaps() = default;
  // One that is finished already. The exposures must be in the order of their ends.
  Overlaps(std::vector<Exposure> exposures, std::vector<analysis::Interval> gaps)
      : closed_(std::move(exposures)), gaps_(std::move(gaps)) {}

  // No list gets longer than `max_kept`.
  void AddCommunication(const analysis::Interval& kernel, size_t max_kept);
  void AddCompute(const analysis::Interval& kernel, size_t max_kept) {
    NoteGap(kernel, max_kept);
    if (!open_.empty()) CloseUntil(kernel.start_ps);
    if (kernel.start_ps > work_until_ps_ + kMinGapPs) idle_ps_ += kernel.start_ps - work_until_ps_;
    work_until_ps_ = std::max(work_until_ps_, kernel.end_ps);
  }
  void Finish() { CloseUntil(INT64_MAX); }

  // Of the communication kernel that ends at this time.
  std::optional<Exposure> Find(int64_t end_ps) const;
  // The long stretches between kernels, in order.
  const std::vector<analysis::Interval>& gaps() const { return gaps_; }

  // For after Finish: keeps the exposures that end in `kept`, and the longest gaps.
  void Trim(const analysis::Interval& kept, size_t max_gaps);

 private:
  static constexpr int64_t kMinGapPs = 200'000'000;
  static constexpr int64_t kMinKeptGapPs = 2'000'000'000;
  struct Open {
    int64_t end_ps = 0;
    int64_t start_ps = 0;
    int64_t idle_before_ps = 0;

    bool operator>(const Open& other) const { return end_ps > other.end_ps; }
  };

  void NoteGap(const analysis::Interval& kernel, size_t max_kept) {
    if (kernel.start_ps > busy_until_ps_ + kMinKeptGapPs && gaps_.size() < max_kept) [[unlikely]] {
      gaps_.push_back({busy_until_ps_, kernel.start_ps});
    }
    busy_until_ps_ = std::max(busy_until_ps_, kernel.end_ps);
  }
  int64_t IdleUntil(int64_t now_ps) const {
    return idle_ps_ + std::max<int64_t>(0, now_ps - work_until_ps_);
  }
  void CloseUntil(int64_t now_ps);

  std::priority_queue<Open, std::vector<Open>, std::greater<>> open_;
  std::vector<Exposure> closed_;  // By end.
  std::vector<analysis::Interval> gaps_;
  int64_t busy_until_ps_ = 0;
  int64_t work_until_ps_ = 0;
  int64_t idle_ps_ = 0;  // Up to then.
};

}  // namespace planetrace::report
