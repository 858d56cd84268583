#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "server/counters/collector.h"
#include "server/history/frame_ring.h"
#include "server/history/progress_tracker.h"
#include "server/recording/recording.h"

namespace planetrace {

// What the history records: the tracers that cost a job nothing to speak of, and the coarsest
// scopes, which mark its steps.
inline constexpr Selection kHistorySelection{.level = 1,
                                             .tracers = Selection::kNccl | Selection::kSamples |
                                                        Selection::kTraining |
                                                        Selection::kDistributed};
inline constexpr int kHistorySamplesPerSecond = 10;

// What the history knows of a process, which may have ended.
struct RememberedProcess {
  bool has_ended() const { return ended_ns != kNeverNs; }

  // Who it is, with all its arguments. Once it has ended, also how.
  v1::Process process;
  std::string short_command;
  pid_t host_pid = 0;
  std::string slurm_job;  // As Agent::slurm_job.
  int64_t since_ns = 0;   // When the history began to follow it.
  int64_t ended_ns = kNeverNs;
};

// What the history has of one process in one window.
struct Excerpt {
  std::vector<KeptFrame> frames;
  uint64_t dropped = 0;
  std::vector<std::string> losses;  // Why some of the window is missing, and the cure.
};

// The history's subscription to one process. If that ends while the process lives, as after the
// daemon was frozen, it subscribes again. Any thread may call any method.
class Follower : private Subscriber {
 public:
  Follower(std::shared_ptr<Recording> recording, FrameRing& ring, DaemonClock& clock);

  // Subscribes if that is due, and lets go of the recording once the process has ended. Never call
  // it on the recording's own thread.
  void Maintain();
  // The subscription ends soon, and there will be no other.
  void Stop();

  bool is_subscribed() const;
  bool AwaitsLastEvents() const;
  const SampledProcess& sampled() const { return sampled_; }
  // Both are kNeverNs while it lives, and the second also if it ended well.
  int64_t ended_ns() const;
  int64_t failed_ns() const;
  RememberedProcess Remembered() const;
  v1::Progress Progress() const;
  Excerpt Read(Window window) const;
  void ForgetBefore(int64_t time_ns);

 private:
  // A time in which events were dropped, or for `reason` nothing was recorded.
  struct Loss {
    Span span;
    uint64_t dropped = 0;
    std::string reason;
  };

  Window window() const override;
  absl::Status Take(SharedChunk& chunk) override;
  void SeeOpenEvents(uint32_t process_id, const Chunk& open) override;
  void OnProgress(Stage stage, v1::Process process) override;

  void NoteGap(int64_t now_ns, std::string reason) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const uint32_t id_;
  const SampledProcess sampled_;
  FrameRing& ring_;
  DaemonClock& clock_;

  mutable absl::Mutex mutex_;
  std::shared_ptr<Recording> recording_ ABSL_GUARDED_BY(mutex_);  // Null once it has ended.
  ProgressTracker tracker_ ABSL_GUARDED_BY(mutex_);
  RememberedProcess remembered_ ABSL_GUARDED_BY(mutex_);
  Window window_ ABSL_GUARDED_BY(mutex_);
  bool is_subscribed_ ABSL_GUARDED_BY(mutex_) = false;
  int64_t subscribe_at_ns_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t reported_ns_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t resumed_ns_ ABSL_GUARDED_BY(mutex_) = 0;  // When it last subscribed again.
  // These two are of this subscription.
  uint64_t reported_drops_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t reported_gaps_ ABSL_GUARDED_BY(mutex_) = 0;
  std::deque<Loss> losses_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace planetrace
