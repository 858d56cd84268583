#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>

#include "absl/synchronization/mutex.h"

namespace planetrace {

// How much each user holds of something that all share, so that one cannot take it all. Any thread
// may call any method.
class UserCounts {
 public:
  struct Totals {
    int64_t of_user = 0;
    int64_t of_all = 0;
  };

  // The totals after the change.
  Totals Add(uid_t user, int64_t change) {
    const absl::MutexLock lock(&mutex_);
    const Totals totals{by_user_[user] += change, of_all_ += change};
    if (totals.of_user == 0) by_user_.erase(user);
    return totals;
  }
  int64_t Of(uid_t user) { return Add(user, 0).of_user; }

 private:
  absl::Mutex mutex_;
  std::map<uid_t, int64_t> by_user_ ABSL_GUARDED_BY(mutex_);
  int64_t of_all_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace planetrace
