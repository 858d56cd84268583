#include "client/scan/overlaps.h"

#include <algorithm>

namespace planetrace::report {

void Overlaps::CloseUntil(int64_t now_ps) {
  for (; !open_.empty() && open_.top() <= now_ps; open_.pop()) {
    ends_.emplace_back(open_.top(), work_until_ps_);
  }
}

int64_t Overlaps::WorkUntilPs(int64_t end_ps) const {
  const auto found = std::ranges::lower_bound(ends_, std::pair(end_ps, INT64_MIN));
  return found != ends_.end() && found->first == end_ps ? found->second : INT64_MIN;
}

}  // namespace planetrace::report
