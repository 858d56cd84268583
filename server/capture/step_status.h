#pragma once

#include <map>
#include <set>

#include "absl/synchronization/mutex.h"
#include "proto/profiler.pb.h"
#include "proto/xplane/chunk.h"

namespace planetrace {

// Collects what the client of a capture of steps needs to know and cannot see in the spool, where
// an event appears only when it ends, or in a summary, which comes last of all. Any thread may use
// it.
class StepStatus {
 public:
  void SeeOpenEvents(uint32_t process_id, const Chunk& open);
  void CountSteps(uint32_t process_id, const Chunk& chunk);
  void NoteFinished(uint32_t process_id);
  void AddTo(v1::CaptureReport& report) const;

 private:
  mutable absl::Mutex mutex_;
  std::set<uint32_t> stepping_ ABSL_GUARDED_BY(mutex_);
  std::set<uint32_t> finished_ ABSL_GUARDED_BY(mutex_);
  // By process and kind of line, since a job may mark the steps that a tracer also finds.
  std::map<std::pair<uint32_t, LineKind>, uint32_t> ended_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace planetrace
