// Who waits for whom: turns a finding's waits, whose ends may overlap, into a small graph.
#include <map>
#include <set>

#include "client/report/picture_data.h"

namespace planetrace::report {
namespace {

constexpr size_t kMaxUnfoldedNodes = 10;
constexpr int kMaxDistanceToldApart = 6;

// The waits that one process takes part in.
struct WaitRoles {
  std::vector<size_t> waits_in;
  std::vector<size_t> awaited_in;

  bool operator<(const WaitRoles& other) const {
    return std::tie(waits_in, awaited_in) < std::tie(other.waits_in, other.awaited_in);
  }
};

// How many waits lie between each process and one that waits for nobody. In a circle there is no
// such process, and one of its members takes that place.
std::map<int, int> DistancesOf(const std::vector<Wait>& waits,
                               const std::map<int, WaitRoles>& roles,
                               const std::vector<int>& culprits) {
  std::map<int, int> distances;
  std::vector<int> queue;
  std::vector<bool> is_followed(waits.size());
  size_t next = 0;
  const auto reach = [&](int process, int distance) {
    if (distances.emplace(process, distance).second) queue.push_back(process);
  };
  const auto spread = [&] {
    for (; next < queue.size(); ++next) {
      const int awaited = queue[next];
      for (const size_t wait : roles.at(awaited).awaited_in) {
        if (is_followed[wait]) continue;
        is_followed[wait] = true;
        for (const int process : waits[wait].waiting) reach(process, distances[awaited] + 1);
      }
    }
  };
  for (const auto& [process, role] : roles) {
    if (role.waits_in.empty()) reach(process, 0);
  }
  spread();
  for (const int process : culprits) {
    if (roles.contains(process)) reach(process, 0);
    spread();
  }
  for (const auto& [process, role] : roles) {
    reach(process, 0);
    spread();
  }
  return distances;
}

// Processes share a node if they take the same part in the same waits. If that gives too many, they
// share one if they are equally far from the end of the chain.
std::vector<std::vector<int>> GroupWaiters(const Finding& finding,
                                           const std::vector<bool>& is_at_fault) {
  std::map<int, WaitRoles> roles;
  for (size_t i = 0; i < finding.waits.size(); ++i) {
    const Wait& wait = finding.waits[i];
    if (wait.waiting.empty() || wait.awaited.empty()) continue;
    for (const int process : wait.waiting) roles[process].waits_in.push_back(i);
    for (const int process : wait.awaited) roles[process].awaited_in.push_back(i);
  }
  const auto group_by = [&](const auto& key_of) {
    std::map<std::pair<bool, decltype(key_of(0))>, size_t> places;
    std::vector<std::vector<int>> groups;
    for (const auto& [process, role] : roles) {
      const auto [place, is_new] =
          places.try_emplace({is_at_fault[process], key_of(process)}, groups.size());
      if (is_new) groups.emplace_back();
      groups[place->second].push_back(process);
    }
    return groups;
  };
  std::vector<std::vector<int>> groups = group_by([&](int process) { return roles.at(process); });
  if (groups.size() <= kMaxUnfoldedNodes) return groups;
  const std::map<int, int> distances = DistancesOf(finding.waits, roles, finding.culprits);
  return group_by([&](int process) {
    const int distance = distances.at(process);
    return distance < kMaxDistanceToldApart ? distance : kMaxDistanceToldApart;
  });
}

}  // namespace

std::optional<WaitGraph> MakeWaitGraph(const Profile& profile, const Finding& finding) {
  const std::vector<bool> is_at_fault = WhoIsAtFault(profile, finding);
  WaitGraph graph;
  std::vector<int> node_of(profile.processes.size());
  for (const std::vector<int>& group : GroupWaiters(finding, is_at_fault)) {
    for (const int process : group) node_of[process] = static_cast<int>(graph.nodes.size());
    graph.nodes.push_back(
        {NamesOf(profile, group), static_cast<int>(group.size()), is_at_fault[group[0]]});
  }
  const auto nodes_of = [&](const std::vector<int>& processes) {
    std::set<int> nodes;
    for (const int process : processes) nodes.insert(node_of[process]);
    return nodes;
  };
  std::map<std::pair<int, int>, WaitGraph::Arrow> arrows;
  for (const Wait& wait : finding.waits) {
    const std::set<int> awaited = nodes_of(wait.awaited);
    for (const int from : nodes_of(wait.waiting)) {
      for (const int to : awaited) {
        if (from == to) continue;
        WaitGraph::Arrow& arrow = arrows[{from, to}];
        if (arrow.waits == 0 || wait.ns > arrow.ns) {
          arrow = {from, to, wait.where, wait.ns, arrow.waits};
        }
        ++arrow.waits;
      }
    }
  }
  if (arrows.empty()) return std::nullopt;
  graph.arrows.reserve(arrows.size());
  for (auto& [ends, arrow] : arrows) graph.arrows.push_back(std::move(arrow));
  return graph;
}

}  // namespace planetrace::report
