#include "client/replay/replay.h"

#include <numeric>
#include <queue>

namespace planetrace::report {
namespace {

// Lanes start as far apart as they were seen to, if their clocks can be trusted with that.
void SetStarts(JobGraph& graph) {
  const auto start_ps = [&](const Lane& lane) {
    return graph.clocks.Align(lane.steps[0].lane, lane.steps[0]).start_ps;
  };
  int64_t first_ps = INT64_MAX;
  bool starts_together = graph.basis != JobGraph::Basis::kMeetings;
  for (const Lane& lane : graph.lanes) {
    first_ps = std::min(first_ps, start_ps(lane));
    starts_together =
        starts_together || graph.clocks.BoundPs(0, lane.steps[0].lane) == kUnknownBound;
  }
  for (const Lane& lane : graph.lanes) {
    graph.nodes[lane.start_node].measured_ps = starts_together ? 0 : start_ps(lane) - first_ps;
  }
}

// The nodes that follow each node.
class Followers {
 public:
  explicit Followers(const std::vector<ReplayNode>& nodes) : ends_(nodes.size() + 1) {
    const auto for_each_edge = [&](auto visit) {
      for (int i = 0; i < std::ssize(nodes); ++i) {
        if (nodes[i].after_work != kNone) visit(nodes[i].after_work, i);
        if (nodes[i].after_transfer != kNone) visit(nodes[i].after_transfer, i);
      }
    };
    for_each_edge([&](int from, int) { ++ends_[from + 1]; });
    std::partial_sum(ends_.begin(), ends_.end(), ends_.begin());
    all_.resize(ends_.back());
    for_each_edge([&](int from, int to) { all_[ends_[from]++] = to; });
  }

  std::span<const int> Of(int node) const {
    const int begin = node == 0 ? 0 : ends_[node - 1];
    return std::span(all_).subspan(begin, ends_[node] - begin);
  }

 private:
  std::vector<int> ends_;
  std::vector<int> all_;
};

}  // namespace

void OrderNodes(JobGraph& graph) {
  SetStarts(graph);
  std::vector<ReplayNode>& nodes = graph.nodes;
  const Followers followers(nodes);
  std::vector<bool> is_placed(nodes.size());
  const auto is_done = [&](int node) { return node == kNone || is_placed[node]; };
  const auto place = [&](int node) {
    is_placed[node] = true;
    graph.order.push_back(node);
  };
  // Nodes that lack only the end of a call, earliest first.
  using Waiting = std::pair<int64_t, int>;
  std::priority_queue<Waiting, std::vector<Waiting>, std::greater<>> waiting;
  graph.order.reserve(nodes.size());
  for (const Lane& lane : graph.lanes) place(lane.start_node);
  for (size_t at = 0; at < graph.order.size(); ++at) {
    for (const int next : followers.Of(graph.order[at])) {
      if (is_placed[next] || !is_done(nodes[next].after_work)) continue;
      if (is_done(nodes[next].after_transfer)) {
        place(next);
      } else if (nodes[next].call != kNone) {
        waiting.emplace(nodes[next].measured_ps, next);
      }
    }
    for (; at + 1 == graph.order.size() && !waiting.empty(); waiting.pop()) {
      const int node = waiting.top().second;
      if (is_placed[node]) continue;
      nodes[node].after_transfer = kNone;
      place(node);
    }
  }
}

double ReplayStepNs(const JobGraph& graph, const Times& times, int from) {
  std::vector<double> at_ns(graph.nodes.size());
  for (const int index : graph.order) {
    const ReplayNode& node = graph.nodes[index];
    double ns = node.after_work == kNone ? ToNs(node.measured_ps) : at_ns[node.after_work];
    if (node.segment != kNone) ns += node.share * times.work_ns[node.segment];
    if (node.after_transfer != kNone) {
      const double transfer_ns = node.call == kNone ? 0 : times.transfer_ns[node.call];
      ns = std::max(ns, at_ns[node.after_transfer] + transfer_ns);
    }
    at_ns[index] = ns;
  }
  double sum_ns = 0;
  double count = 0;
  for (const Lane& lane : graph.lanes) {
    const auto first = std::ranges::lower_bound(lane.steps, from, {}, &RankStep::index);
    if (first == lane.steps.end()) continue;
    const int start = first == lane.steps.begin() ? lane.start_node : (first - 1)->end_node;
    sum_ns += at_ns[lane.steps.back().end_node] - at_ns[start];
    count += static_cast<double>(lane.steps.end() - first);
  }
  return sum_ns / count;
}

double MeasuredStepNs(const JobGraph& graph) {
  SumPs sum_ps = 0;
  double count = 0;
  for (const Lane& lane : graph.lanes) {
    for (const RankStep& step : lane.steps) sum_ps += step.ps();
    count += static_cast<double>(lane.steps.size());
  }
  return ToNs(sum_ps) / count;
}

}  // namespace planetrace::report
