// The last minutes of every process, which `planetraced --history` keeps at all times.
//
//   recording --+--> history: a standing subscription --> ring of frames --+
//               |                                                          v
//               +--> a capture whose window opens in the past -----------> spool
//
// A recording delivers each chunk once. Such a capture takes the chunks that were delivered before
// it began to follow the recording from the ring, and gets the later ones itself. So nothing is
// missing or repeated where the two meet.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/counters/counter_sampler.h"
#include "server/history/follower.h"
#include "server/history/history_options.h"

namespace planetrace {

// Any thread may call any method. Times are on the daemon's clock.
class History {
 public:
  static constexpr uint32_t kHost = 0;  // As a process's id: the host's own counters and faults.

  // With no counter sources, it starts no thread of its own.
  History(const HistoryOptions& options, const RecordingContext& context,
          std::vector<CounterSource> counter_sources);
  ~History();

  // For each hello of a process. The caller wakes the recording.
  void Follow(const std::shared_ptr<Recording>& recording);
  // Ends its subscriptions, and waits for that. What it holds can still be read.
  void Shutdown();

  const HistoryOptions& options() const { return options_; }
  int64_t began_ns() const { return began_ns_; }
  uint64_t bytes() const;
  // The earliest time that it has of the processes that `is_wanted` accepts, and that lived in the
  // `asked` time before now.
  int64_t ReachNs(absl::FunctionRef<bool(const RememberedProcess&)> is_wanted,
                  absl::Duration asked) const;
  std::vector<RememberedProcess> Processes() const;
  // Puts the processes that `is_wanted` accepts into `listing`, with their progress. Of those that
  // have ended it takes only the ones that failed.
  void List(absl::FunctionRef<bool(const RememberedProcess&)> is_wanted, bool with_arguments,
            v1::ListProcessesResponse& listing) const;
  // Whether a process has left whose last events are still being read.
  bool AwaitsLastEvents() const;

  // Takes in the counters and faults that have been read but not stored yet.
  void FlushCounters();
  Excerpt Read(uint32_t process_id, Window window) const;
  // All that it should have of a process that lives.
  Excerpt ReadWhole(uint32_t process_id) const;

 private:
  void KeepCounters(const Chunk& chunk, uint32_t process_id);
  std::vector<std::shared_ptr<Follower>> Followers() const;
  int64_t KeepsFromNs(int64_t failed_ns, int64_t now_ns) const;
  void ForgetWhatIsOld(int64_t now_ns);
  Pause Step();

  const HistoryOptions options_;
  const RecordingContext& context_;
  const int64_t began_ns_;
  FrameRing ring_;

  absl::Mutex counters_mutex_;
  CounterSampler counters_ ABSL_GUARDED_BY(counters_mutex_);

  mutable absl::Mutex mutex_;
  std::map<uint32_t, std::shared_ptr<Follower>> followers_ ABSL_GUARDED_BY(mutex_);
  bool is_shut_down_ ABSL_GUARDED_BY(mutex_) = false;

  const std::unique_ptr<Task> task_;  // Last, so that it ends before the rest is destroyed.
};

}  // namespace planetrace
