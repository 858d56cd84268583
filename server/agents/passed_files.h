#pragma once

#include <sys/types.h>

#include <map>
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
  // Closes those that nobody has asked for in a while.
  void Expire(absl::Time now);

 private:
  struct Entry {
    UniqueFd fd;
    absl::Time arrival;
  };

  mutable absl::Mutex mutex_;
  std::multimap<std::pair<uid_t, uint64_t>, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::map<uid_t, size_t> counts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace planetrace
