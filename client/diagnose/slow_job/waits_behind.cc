#include "client/diagnose/slow_job/slow_job.h"

namespace planetrace::report {

std::vector<Wait> WaitsBehind(const Mending& mending, std::span<const int> lanes) {
  constexpr size_t kMaxLevels = 4;
  const JobGraph& graph = mending.graph();
  struct Waiting {
    int64_t ps = 0;
    NameId name = kNoName;
  };
  std::vector<absl::flat_hash_map<int, Waiting>> waits(graph.lanes.size());  // By the awaited lane.
  std::vector<int64_t> counted_ps(graph.lanes.size());
  for (const Call& call : graph.calls) {
    if (call.meeting == kNone || call.wait_ps == 0 || call.is_hidden) continue;
    const int last = graph.calls[graph.meetings[call.meeting].calls[call.awaited - 1]].lane;
    const int64_t start_ps = call.end_ps - call.blocked_ps;
    // A send and a receive that wait side by side count once.
    const int64_t from_ps =
        call.event->name == kNoName
            ? start_ps
            : std::max(start_ps, std::exchange(counted_ps[call.lane], call.end_ps));
    const int64_t ps = std::min(call.event->start_ps + call.wait_ps, call.end_ps) - from_ps;
    if (ps <= 0) continue;
    Waiting& waiting = waits[call.lane][last];
    if (ps > waiting.ps) waiting.name = call.event->name;
    waiting.ps += ps;
  }
  std::vector<size_t> levels(graph.lanes.size(), SIZE_MAX);
  std::vector<int> awaited(lanes.begin(), lanes.end());
  for (const int lane : lanes) levels[lane] = 0;
  std::vector<Wait> arrows;
  while (arrows.size() < kMaxLevels) {
    std::vector<int> waiting;
    Waiting longest;
    double sum_ns = 0;
    for (int lane = 0; lane < std::ssize(graph.lanes); ++lane) {
      if (levels[lane] != SIZE_MAX) continue;
      int64_t for_level_ps = 0;
      int64_t all_ps = 0;
      for (const auto& [last, wait] : waits[lane]) {
        all_ps += wait.ps;
        if (levels[last] != arrows.size()) continue;
        for_level_ps += wait.ps;
        if (wait.ps > longest.ps) longest = wait;
      }
      if (for_level_ps * 4 <= all_ps) continue;
      waiting.push_back(lane);
      sum_ns += ToNs(for_level_ps);
    }
    if (waiting.empty()) break;
    arrows.push_back({mending.ProcessesOf(waiting), mending.ProcessesOf(awaited),
                      longest.name == kNoName ? "a call that was not recorded"
                                              : mending.profile().names[longest.name],
                      sum_ns / static_cast<double>(waiting.size())});
    for (const int lane : waiting) levels[lane] = arrows.size();
    awaited = std::move(waiting);
  }
  return arrows;
}

}  // namespace planetrace::report
