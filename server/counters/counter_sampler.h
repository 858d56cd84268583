#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/convert/timeline.h"
#include "server/counters/counter_planes.h"

namespace planetrace {

struct CounterSource {
  std::string name;
  std::function<std::unique_ptr<Collector>()> open;  // Null from it: there is nothing to read.
};

// All that the daemon samples. `root` holds `proc` and `sys`.
std::vector<CounterSource> CounterSourcesUnder(const std::filesystem::path& root);

// Samples counters through one capture. A driver or a file system can hang, so each source has a
// thread that shares nothing else with the capture, and that is left behind if it must be.
class CounterSampler {
 public:
  // All times are on one clock of the caller's, which now reads `now_ns`. `deliver` is called only
  // from Update and Finish.
  CounterSampler(int64_t now_ns, std::vector<CounterSource> sources, ChunkDelivery deliver);
  ~CounterSampler();

  // For one thread, which calls Update on each change and a few times a second, and Finish once.
  // Finish returns notes for the user.
  void Update(int64_t now_ns, Window window, std::vector<SampledProcess> processes);
  std::vector<std::string> Finish(Window window);

  // Any thread shows it the chunks of traced work, from which it learns the cards in use.
  void Notice(const Chunk& chunk);

 private:
  struct Exchange;

  static void Sample(Exchange& exchange, const CounterSource& source, size_t index);
  void Flush(int64_t now_ns);

  const std::shared_ptr<Exchange> exchange_;
  std::vector<std::string> names_;
  CounterPlanes planes_;
  int64_t next_flush_ns_ = 0;

  absl::Mutex mutex_;
  std::set<std::string> busy_uuids_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace planetrace
