#include "client/diagnose/hang_circles.h"

namespace planetrace::report::hang {
namespace {

using Arrows = std::vector<std::vector<int>>;

// Marks all that can be reached from `from` and is not marked yet, and returns it.
std::vector<int> Reach(const Arrows& arrows, int from, std::vector<bool>& is_marked) {
  if (is_marked[from]) return {};
  is_marked[from] = true;
  std::vector<int> reached = {from};
  for (size_t i = 0; i < reached.size(); ++i) {
    for (const int next : arrows[reached[i]]) {
      if (!is_marked[next]) reached.push_back(next);
      is_marked[next] = true;
    }
  }
  return reached;
}

// The nodes in the order in which a depth-first search leaves them.
std::vector<int> Postorder(const Arrows& arrows) {
  std::vector<int> order;
  std::vector<bool> is_seen(arrows.size());
  std::vector<std::pair<int, size_t>> path;
  for (int start = 0; start < std::ssize(arrows); ++start) {
    if (!is_seen[start]) path.emplace_back(start, 0);
    is_seen[start] = true;
    while (!path.empty()) {
      auto& [node, next] = path.back();
      if (next == arrows[node].size()) {
        order.push_back(node);
        path.pop_back();
      } else if (const int target = arrows[node][next++]; !is_seen[target]) {
        is_seen[target] = true;
        path.emplace_back(target, 0);
      }
    }
  }
  return order;
}

}  // namespace

std::vector<Circle> FindCircles(const WaitGraph& graph) {
  // The nodes are the members, and then the meetings.
  const int members = static_cast<int>(graph.members.size());
  Arrows forward(graph.members.size() + graph.meetings.size());
  for (int i = 0; i < members; ++i) {
    for (const int meeting : graph.members[i].meetings) forward[i].push_back(members + meeting);
  }
  for (size_t i = 0; i < graph.meetings.size(); ++i) {
    forward[members + i] = graph.meetings[i].awaited;
  }
  for (const std::vector<int>& sides : graph.mismatches) {
    for (const int side : sides) forward[members + side].clear();
  }
  Arrows backward(forward.size());
  for (int node = 0; node < std::ssize(forward); ++node) {
    for (const int target : forward[node]) backward[target].push_back(node);
  }

  // The node that a search against the arrows leaves last lies where paths end. All that it can
  // reach is then one circle, or itself alone, and all that can reach it is dealt with.
  const std::vector<int> order = Postorder(backward);
  std::vector<bool> is_done(forward.size());
  std::vector<bool> is_at_end(forward.size());
  std::vector<Circle> circles;
  for (auto node = order.rbegin(); node != order.rend(); ++node) {
    if (is_done[*node]) continue;
    const std::vector<int> end = Reach(forward, *node, is_at_end);
    Reach(backward, *node, is_done);
    if (end.size() < 2) continue;
    Circle& circle = circles.emplace_back();
    for (const int one : end) {
      (one < members ? circle.members : circle.meetings)
          .push_back(one < members ? one : one - members);
    }
    std::ranges::sort(circle.members);
    std::ranges::sort(circle.meetings, {},
                      [&](int i) { return std::pair(-std::ssize(graph.meetings[i].waiting), i); });
  }
  return circles;
}

}  // namespace planetrace::report::hang
