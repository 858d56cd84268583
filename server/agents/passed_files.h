#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "proto/base/file.h"

namespace planetrace {

// Keeps the descriptors that agents pass in kMappedFile, until the record that names each has been
// read. A user's processes get only what that user has passed. Any thread may call any method.
class PassedFiles {
 public:
  // Ask before receiving a descriptor. The kernel discards one that is not received.
  bool HasRoomFor(uid_t uid) const;
  void Put(uid_t uid, uint64_t ticket, UniqueFd fd, absl::Time now);
  // Invalid if none has come in that time.
  UniqueFd Take(uid_t uid, uint64_t ticket, absl::Duration patience);
  // Closes those that nobody has asked for in a while. They count until they are closed.
  void Expire(absl::Time now);

 private:
  struct Entry {
    UniqueFd fd;
    absl::Time arrival;
  };
  // Files that a thread is closing.
  struct Closing {
    std::weak_ptr<void> thread;  // Expires when it is done.
    size_t count;
  };

  void Discharge(uid_t uid, size_t count) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  std::multimap<std::pair<uid_t, uint64_t>, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::map<uid_t, Closing> closing_ ABSL_GUARDED_BY(mutex_);
  std::map<uid_t, size_t> counts_ ABSL_GUARDED_BY(mutex_);
  size_t count_of_all_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace planetrace
