#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/base/recent_map.h"
#include "proto/stream/event_stream.h"

namespace planetrace {

// Remembers the scopes, step and collective that were open at each launch in a JSON trace, and adds
// them to the kernels of that launch, as the daemon does in a capture.
class TorchLaunches {
 public:
  TorchLaunches();

  // These two take the events of each thread in the order of their starts.
  void AddScope(const Event& scope, int64_t thread);
  void AddRuntimeCall(const Event& call, int64_t thread, std::optional<int64_t> step);

  bool Knows(uint64_t correlation) const { return launches_.Find(correlation) != nullptr; }

  // Appends what the event's launch, which must be known, says about it. The texts of the new stats
  // are valid until the next call of any other method.
  void Annotate(const Event& event, uint64_t correlation, std::vector<NamedStat>& stats);

 private:
  struct Collective {
    std::vector<NamedStat> stats;
    std::list<std::string> texts;  // Of those stats.
  };
  struct OpenScope {
    std::string name;
    int64_t end_ps = 0;
    std::shared_ptr<const Collective> collective;  // Its own, or that of a scope around it.
  };
  struct Launch {
    std::vector<std::string> levels;
    std::string innermost;
    std::optional<int64_t> step;
    bool is_of_graph = false;
    std::shared_ptr<const Collective> collective;
  };

  std::vector<OpenScope>& ScopesAt(const Event& event, int64_t thread);

  absl::flat_hash_map<int64_t, std::vector<OpenScope>> scopes_;  // By thread.
  RecentMap<Launch> launches_;                                   // By correlation id.
  std::vector<std::string> level_keys_;
  std::string op_;
};

}  // namespace planetrace
