#pragma once

#include <set>

#include "absl/synchronization/mutex.h"
#include "proto/profiler.pb.h"
#include "proto/xplane/chunk.h"

namespace planetrace {

// Collects what the client of a capture of steps needs to know and cannot see in the spool, where
// an event appears only when it ends. Any thread may use it.
class StepStatus {
 public:
  void SeeOpenEvents(uint32_t process_id, const Chunk& open);
  void NoteFinished(uint32_t process_id);
  void AddTo(v1::CaptureReport& report) const;

 private:
  mutable absl::Mutex mutex_;
  std::set<uint32_t> stepping_ ABSL_GUARDED_BY(mutex_);
  std::set<uint32_t> finished_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace planetrace
