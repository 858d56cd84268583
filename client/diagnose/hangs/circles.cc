#include "client/diagnose/hangs/circles.h"

#include <span>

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

// Whether the member waits in a call that has followed its last one before.
bool KeepsItsOrder(const Profile& profile, const WaitGraph& graph, const Member& member) {
  const ProcessProfile& process = profile.processes[member.process];
  const auto is_like = [](const Collective& a, const Collective& b) {
    return a.communicator == b.communicator && a.name == b.name && a.peer == b.peer;
  };
  std::span<const Collective> calls = process.collectives;
  if (calls.empty() || process.has_more_collectives) return false;
  const Meeting& meeting = graph.meetings[member.meetings[0]];
  // With no ends, the list also has the call that it waits in, and any that it has queued since.
  if (meeting.basis == Meeting::Basis::kQueued) {
    const auto own = std::ranges::find_if(calls, [&](const Collective& call) {
      return is_like(call, meeting.call) && call.sequence == meeting.call.sequence;
    });
    calls = {calls.begin(), std::min(own, calls.end() - 1)};
  }
  for (size_t i = 1; i < calls.size(); ++i) {
    if (is_like(calls[i - 1], calls.back()) && calls[i - 1].bytes == calls.back().bytes &&
        is_like(calls[i], meeting.call)) {
      return true;
    }
  }
  return false;
}

}  // namespace

std::vector<int> OutOfOrder(const Profile& profile, const WaitGraph& graph, const Circle& circle) {
  std::vector<int> odd = circle.members;
  std::erase_if(odd, [&](int i) { return KeepsItsOrder(profile, graph, graph.members[i]); });
  if (!odd.empty() && odd.size() < circle.members.size()) return odd;
  for (const int meeting : circle.meetings) {
    const std::vector<int>& waiting = graph.meetings[meeting].waiting;
    if (2 * waiting.size() <= circle.members.size()) break;
    odd.clear();
    std::ranges::set_difference(circle.members, waiting, std::back_inserter(odd));
    if (!odd.empty() && 2 * odd.size() < circle.members.size()) return odd;
  }
  return circle.members;
}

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
