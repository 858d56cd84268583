#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/convert/timeline.h"
#include "server/counters/counter_planes.h"
#include "server/counters/fault_log.h"

namespace planetrace {

struct CounterSource {
  std::string name;
  std::function<std::unique_ptr<Collector>()> open;  // Null from it: there is nothing to read.
  // A source whose samples take more CPU time than this is sampled less often, in proportion.
  absl::Duration cpu_per_sample = absl::Milliseconds(2);
  absl::Duration min_period = absl::ZeroDuration();  // For one that is slow to read.
  // A fault may be what ends a job or a capture. So a source of faults is read for a while after
  // the last process has gone, and once more when the window has closed.
  bool has_faults = false;
};

struct CounterPace {
  absl::Duration sample_period = absl::Milliseconds(100);
  absl::Duration flush_period = absl::Seconds(1);  // How often Update delivers.
  // How long Update keeps back the samples of a card, in case traced work on it comes and earns it
  // a plane of its own. A caller that traces no GPU work gives 0.
  absl::Duration traced_work_patience = absl::Seconds(10);
  // For a sampler that serves several users, each of whom may see only their own cards.
  bool cards_go_to_holders = false;
};

// All that the daemon samples. `root` holds `proc`, `sys` and `dev`.
std::vector<CounterSource> CounterSourcesUnder(const std::filesystem::path& root);

// Samples counters and faults through one capture, or for as long as the history is kept. A driver
// or a file system can hang, so each source has a thread that shares nothing else with the caller,
// and that is left behind if it must be.
class CounterSampler {
 public:
  // All times are on one clock of the caller's, which now reads `now_ns`. `deliver` is called only
  // from Update, Flush and Finish.
  CounterSampler(int64_t now_ns, std::vector<CounterSource> sources, ChunkDelivery deliver,
                 CounterPace pace = {});
  ~CounterSampler();

  // For one thread at a time, which calls Update on each change and a few times a second, and
  // Finish once. Finish returns notes for the user.
  void Update(int64_t now_ns, Window window, std::vector<SampledProcess> processes);
  // Delivers at once all that has been read so far, including the samples of cards that are held
  // and the part so far of each fault that lasts.
  void Flush(int64_t now_ns);
  std::vector<std::string> Finish(Window window);

  // Any thread shows it the chunks of traced work, from which it learns the cards in use.
  void Notice(const Chunk& chunk);

 private:
  struct Exchange;
  class SourceThread;

  void TakeRounds();
  void Deliver(int64_t now_ns, bool delivers_all);

  const std::shared_ptr<Exchange> exchange_;
  std::vector<std::string> names_;
  CounterPlanes planes_;
  FaultLog faults_;
  int64_t next_flush_ns_ = 0;

  absl::Mutex mutex_;
  std::set<std::string> busy_uuids_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace planetrace
