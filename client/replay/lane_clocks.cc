#include "client/replay/lane_clocks.h"

#include <cmath>
#include <map>

#include "client/replay/job_graph.h"
#include "client/scan/matching.h"
#include "client/scan/median_deviation.h"

namespace planetrace::report {
namespace {

constexpr size_t kMinEnds = 3;
constexpr size_t kMaxEnds = 128;
// Members do not leave at quite the same moment, and some are always first.
constexpr int64_t kLeastErrorPs = 25'000'000;
constexpr double kErrorsPerMad = 3;

// The members of a long transfer leave further apart than those of a short one.
constexpr int64_t kErrorsPerStay = 10;

// Two hosts' ends of one collective.
struct EndPair {
  int64_t stay_ps = 0;  // The shorter of the two.
  int64_t difference_ps = 0;
};

struct Offset {
  int host = 0;
  int64_t ps = 0;  // What to add to its times.
  int64_t error_ps = 0;
};

// For each host, the offsets of others from it.
using OffsetsByHost = std::map<int, std::vector<Offset>>;

OffsetsByHost OffsetsBetweenHosts(const Profile& profile, const JobGraph& graph) {
  const auto host_of = [&](int call) {
    return profile.processes[graph.lanes[graph.calls[call].lane].process].host;
  };
  std::map<std::pair<int, int>, std::vector<EndPair>> pairs;
  for (const Meeting& meeting : graph.meetings) {
    const int first = std::ranges::min(meeting.calls, {}, host_of);
    const Collective& event = *graph.calls[first].event;
    // gloo's send lasts until the job asks for its end.
    const bool is_lazy = meeting.is_transfer && event.device == Collective::kOnHost;
    if (meeting.has_root || is_lazy || event.ps() == 0) continue;
    int last_host = host_of(first);
    for (const int call : meeting.calls) {
      if (std::exchange(last_host, host_of(call)) == host_of(call) ||
          host_of(call) == host_of(first))
        continue;
      const Collective& other = *graph.calls[call].event;
      std::vector<EndPair>& ends = pairs[{host_of(first), host_of(call)}];
      if (ends.size() < kMaxEnds)
        ends.push_back({std::min(event.ps(), other.ps()), event.end_ps - other.end_ps});
    }
  }
  OffsetsByHost offsets;
  for (auto& [hosts, ends] : pairs) {
    if (ends.size() < kMinEnds) continue;
    std::ranges::sort(ends, {}, &EndPair::stay_ps);
    ends.resize(std::max(kMinEnds, ends.size() / 4));
    std::vector<double> values;
    values.reserve(ends.size());
    for (const EndPair& pair : ends) values.push_back(static_cast<double>(pair.difference_ps));
    const auto [middle, deviation] = MedianAndDeviationOf(std::move(values));
    const int64_t error_ps = kLeastErrorPs + ends.back().stay_ps / kErrorsPerStay +
                             std::llround(kErrorsPerMad * deviation);
    offsets[hosts.first].push_back({hosts.second, std::llround(middle), error_ps});
    offsets[hosts.second].push_back({hosts.first, -std::llround(middle), error_ps});
  }
  return offsets;
}

}  // namespace

LaneClocks::LaneClocks(const Profile& profile, const JobGraph& graph) : profile_(&profile) {
  OffsetsByHost offsets = OffsetsBetweenHosts(profile, graph);
  std::map<int, Clock> hosts;
  const auto bound_ns = [&](int host) { return profile.hosts[host].clock_bound_ns; };
  for (const Lane& lane : graph.lanes) {
    const int root = profile.processes[lane.process].host;
    std::vector<int> reached;
    if (hosts[root].root < 0) reached.push_back(hosts[root].root = root);
    for (size_t at = 0; at < reached.size(); ++at) {
      const Clock from = hosts[reached[at]];
      for (const Offset& offset : offsets[reached[at]]) {
        const Clock next{0, root, from.shift_ps + offset.ps, from.error_ps + offset.error_ps};
        const bool is_bound = bound_ns(root) >= 0 && bound_ns(offset.host) >= 0;
        const double known_ns =
            static_cast<double>(bound_ns(root)) + static_cast<double>(bound_ns(offset.host));
        // What the capture measured stands, if it is the closer or says that this cannot be.
        if (hosts[offset.host].root >= 0 ||
            (is_bound &&
             ToNs(std::max(next.error_ps, std::abs(next.shift_ps) - next.error_ps)) > known_ns)) {
          continue;
        }
        hosts[offset.host] = next;
        reached.push_back(offset.host);
      }
    }
    lanes_.push_back(hosts[root]);
    lanes_.back().process = lane.process;
  }
}

int64_t LaneClocks::BoundPs(int lane, int other) const {
  const Clock& a = lanes_[lane];
  const Clock& b = lanes_[other];
  const int64_t bound_ps = ClockBoundPs(*profile_, a.process, b.process);
  if (bound_ps == 0) return 0;
  if (a.root == b.root) return a.error_ps + b.error_ps;
  return bound_ps == kUnknownBound ? bound_ps : bound_ps + std::abs(a.shift_ps - b.shift_ps);
}

}  // namespace planetrace::report
