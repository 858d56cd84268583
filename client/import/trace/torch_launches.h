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
  void AddScope(const Event& scope, int64_t thread_id);
  void AddRuntimeCall(const Event& call, int64_t thread_id, std::optional<int64_t> step);

  bool Knows(uint64_t correlation) const { return launches_.Find(correlation) != nullptr; }

  // Appends what the event's launch, which must be known, says about it. The texts of the new stats
  // are valid until the next call of any other method.
  void Annotate(const Event& event, uint64_t correlation, std::vector<NamedStat>& stats);

 private:
  struct Collective {
    std::vector<NamedStat> stats;
    std::list<std::string> texts;  // Of those stats.
  };
  // The scopes around a launch. A job has few such paths and many launches, which share them.
  struct Path {
    std::vector<std::string> levels;
    std::string op;
    std::string nvtx_range;
  };
  struct OpenScope {
    size_t name_at = 0;  // In Thread::names.
    size_t name_size = 0;
    int64_t end_ps = 0;
    bool is_nvtx = false;
    std::shared_ptr<const Collective> collective;  // Its own, or that of a scope around it.
  };
  struct Thread {
    absl::string_view NameOf(const OpenScope& scope) const {
      return absl::string_view(names).substr(scope.name_at, scope.name_size);
    }

    std::vector<OpenScope> scopes;
    std::string names;  // Those of the scopes, one after another.
  };
  struct Launch {
    std::shared_ptr<const Path> path;
    std::shared_ptr<const Collective> collective;
    std::optional<int64_t> step;
    bool is_of_graph = false;
  };

  Thread& ThreadAt(const Event& event, int64_t id);
  static std::shared_ptr<const Collective> CollectiveOf(const Event& scope);
  std::shared_ptr<const Path> PathOf(const Thread& thread);

  absl::flat_hash_map<int64_t, Thread> threads_;
  absl::flat_hash_map<std::string, std::shared_ptr<const Path>> paths_;
  size_t path_bytes_ = 0;
  std::string path_key_;
  RecentMap<Launch> launches_;  // By correlation id.
  std::vector<std::string> level_keys_;
};

}  // namespace planetrace
