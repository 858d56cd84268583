#include "proto/scan/overlaps.h"

#include <algorithm>

namespace planetrace::report {

void Overlaps::AddCommunication(const analysis::Interval& kernel, size_t max_kept) {
  NoteGap(kernel, max_kept);
  if (closed_.size() + open_.size() >= max_kept) return;
  open_.push({kernel.end_ps, kernel.start_ps, IdleUntil(kernel.start_ps)});
}

void Overlaps::CloseUntil(int64_t now_ps) {
  for (; !open_.empty() && open_.top().end_ps <= now_ps; open_.pop()) {
    const Open& kernel = open_.top();
    const int64_t tail_ps =
        kernel.end_ps - std::clamp(work_until_ps_, kernel.start_ps, kernel.end_ps);
    closed_.push_back({kernel.end_ps,
                       std::max(tail_ps, IdleUntil(kernel.end_ps) - kernel.idle_before_ps),
                       work_until_ps_});
  }
}

void Overlaps::Trim(const analysis::Interval& kept, size_t max_gaps) {
  std::erase_if(closed_, [&](const Exposure& one) {
    return one.end_ps < kept.start_ps || one.end_ps > kept.end_ps;
  });
  closed_.shrink_to_fit();
  open_ = {};
  if (gaps_.size() <= max_gaps) return;
  std::ranges::stable_sort(gaps_, std::greater(), &analysis::Interval::ps);
  gaps_.resize(max_gaps);
  gaps_.shrink_to_fit();
  std::ranges::sort(gaps_, {}, &analysis::Interval::start_ps);
}

std::optional<Exposure> Overlaps::Find(int64_t end_ps) const {
  std::optional<Exposure> longest;
  for (auto found = std::ranges::lower_bound(closed_, end_ps, {}, &Exposure::end_ps);
       found != closed_.end() && found->end_ps == end_ps; ++found) {
    if (!longest || found->idle_ps > longest->idle_ps) longest = *found;
  }
  return longest;
}

}  // namespace planetrace::report
