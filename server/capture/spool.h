#pragma once

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "proto/base/file.h"

namespace planetrace {

// The disk space that all of a daemon's captures share.
//
// A capture whose client has stalled must not take it all. So the last eighth is open only to
// captures that hold little, as those do whose clients keep up.
struct SpoolBudget {
  bool Admits(uint64_t held_bytes, uint64_t more_bytes) const {
    const uint64_t free_bytes = max_bytes - std::min<uint64_t>(max_bytes, used_bytes);
    return more_bytes <= free_bytes &&
           (free_bytes - more_bytes >= max_bytes / 8 || held_bytes <= free_bytes / 4);
  }

  uint64_t max_bytes = 0;
  std::atomic<uint64_t> used_bytes = 0;
};

// One capture's frames, on their way from the converters to the client. Any thread may use it.
class Spool {
 public:
  // Takes over what the file holds already.
  static absl::StatusOr<std::unique_ptr<Spool>> Open(const std::filesystem::path& path,
                                                     std::shared_ptr<SpoolBudget> budget);
  ~Spool();

  // Takes all of the frame or none. The error says what to do.
  absl::Status Append(absl::string_view frame);
  // No more will come.
  void Close();

  absl::StatusOr<std::string> Read(uint64_t offset, size_t max_bytes, absl::Duration patience);
  // Gives back the disk space before `offset`.
  void Free(uint64_t offset);
  uint64_t size() const;

 private:
  Spool(File file, std::shared_ptr<SpoolBudget> budget);

  const std::shared_ptr<SpoolBudget> budget_;
  // Append runs on a recording's thread, which other captures share. So Read and Free do their work
  // on the disk under a lock of their own.
  absl::Mutex reader_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  mutable absl::Mutex mutex_;
  File file_;  // Its size is guarded by `mutex_`.
  uint64_t freed_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace planetrace
