#include "client/diagnose/explain/timed_causes.h"

#include "re2/re2.h"

namespace planetrace::report::explain {
namespace {

constexpr double kMinExplained = 0.25;
constexpr double kWellExplained = 0.5;
constexpr double kToDescend = 0.6;  // A child that holds this much is the better answer.
constexpr double kWholeLoop = 0.9;  // A call that takes this much of the time is the loop itself.
constexpr double kMoreKernelsRatio = 1.1;

// Tells which nodes of a tree are, or lie below, a wait for other ranks or for a GPU.
class WaitingNodes {
 public:
  // With `backward_waits`, a backward pass counts as one, since it waits for the gradients.
  WaitingNodes(const Profile& profile, const Tree& tree, const ProcessProfile& process,
               bool backward_waits)
      : profile_(profile), tree_(tree), backward_waits_(backward_waits), known_(tree.size()) {
    known_[kRoot] = kWorks;
    for (const Collective& item : process.collectives) names_[item.name] = true;
  }

  bool Contains(NodeId node) {
    std::vector<NodeId> missing;
    for (NodeId at = node; known_[at] == kUnknown; at = tree_[at].parent) missing.push_back(at);
    for (auto at = missing.rbegin(); at != missing.rend(); ++at) {
      const bool waits = known_[tree_[*at].parent] == kWaits || IsWait(tree_[*at].name);
      known_[*at] = waits ? kWaits : kWorks;
    }
    return known_[node] == kWaits;
  }

 private:
  enum Answer : uint8_t { kUnknown, kWorks, kWaits };

  bool IsWait(NameId name) {
    static const LazyRE2 kWait = {
        R"((?i)/distributed_c10d\.py:|^(c10d::|gloo:|nccl|mpi[:_]|record_param_comms))"
        R"(|(^|[ .])(all[_-]?(reduce|gather|to[_-]?all)|reduce[_-]?scatter|barrier)$)"
        R"(|synchronize$|block_until_ready|^cudaMemcpy|^aten::(item|_local_scalar_dense)$)"
        R"(|^<built-in(>| method) (\w+\.)*(item|tolist|cpu|wait)\b)"};
    static const LazyRE2 kBackward = {"(?i)backward"};
    const auto [entry, is_new] = names_.try_emplace(name);
    if (is_new) {
      const std::string& text = profile_.names[name];
      entry->second = RE2::PartialMatch(text, *kWait) ||
                      (backward_waits_ && RE2::PartialMatch(text, *kBackward));
    }
    return entry->second;
  }

  const Profile& profile_;
  const Tree& tree_;
  const bool backward_waits_;
  std::vector<Answer> known_;
  absl::flat_hash_map<NameId, bool> names_;
};

// By node, with all below it. Self times in `waiting` are left out, if that is given.
std::vector<double> TotalsOf(const Tree& tree, const SelfTimes& times, WaitingNodes* waiting) {
  std::vector<double> totals(tree.size());
  for (const auto& [node, ps] : times) {
    if (waiting == nullptr || !waiting->Contains(node)) totals[node] += ToNs(ps);
  }
  tree.SumUpwards(totals);
  return totals;
}

// Self times count from the first step on. This takes out the long calls of a first step that is
// start-up, and those that come after training.
void KeepToTraining(const Tree& tree, bool is_scopes, const ProcessProfile& process,
                    const Interval& training, std::vector<double>& totals) {
  if (process.steps.empty() || process.has_more_steps || process.has_more_collectives) return;
  for (const ThreadTimeline& thread : process.threads) {
    for (const TimedCall& call : thread.long_calls) {
      if (!thread.drives_job || call.is_scope != is_scopes || call.node >= tree.size()) continue;
      const int64_t outside_ps = call.OverlapPs(process.steps[0].start_ps, training.start_ps) +
                                 call.OverlapPs(training.end_ps, INT64_MAX);
      totals[call.node] = std::max(0.0, totals[call.node] - ToNs(outside_ps));
    }
  }
}

struct Totals {
  std::vector<double> own;
  std::vector<double> usual;  // Only of the nodes that have time in `own`.

  double Excess(NodeId node) const { return own[node] - usual[node]; }
};

// There are none if no peer has such times: one that lacks a tracer is not one that spends no time.
std::optional<Totals> CompareTrees(const Profile& profile, const Comparison& comparison,
                                   const Tree& tree, SelfTimes ProcessProfile::*times,
                                   WaitingNodes* waiting) {
  const auto totals_of = [&](const Excerpt& excerpt) {
    const ProcessProfile& process = profile.processes[excerpt.process];
    std::vector<double> totals = TotalsOf(tree, process.*times, waiting);
    if (times == &ProcessProfile::code_times || times == &ProcessProfile::scope_times) {
      KeepToTraining(tree, &tree == &profile.scopes, process, excerpt.windows[0], totals);
    }
    return totals;
  };
  if ((profile.processes[comparison.own[0].process].*times).empty()) return std::nullopt;
  std::vector<std::vector<double>> peers;
  for (const std::vector<Excerpt>& peer : comparison.usual) {
    if (!(profile.processes[peer[0].process].*times).empty()) peers.push_back(totals_of(peer[0]));
  }
  if (peers.empty()) return std::nullopt;
  Totals totals{totals_of(comparison.own[0]), std::vector<double>(tree.size())};
  std::vector<double> values(peers.size());
  for (NodeId node = 0; node < tree.size(); ++node) {
    if (totals.own[node] == 0) continue;
    for (size_t i = 0; i < peers.size(); ++i) values[i] = peers[i][node];
    totals.usual[node] = Median(values);
  }
  return totals;
}

// The innermost node from `first` on that holds most of the largest excess.
NodeId NodeWithExcess(const Tree& tree, const Totals& totals, NodeId first) {
  NodeId best = first;
  for (NodeId node = first + 1; node < tree.size(); ++node) {
    if (totals.Excess(node) > totals.Excess(best)) best = node;
  }
  const double most_ns = totals.Excess(best);
  for (NodeId node = best + 1; node < tree.size(); ++node) {
    if (tree[node].parent == best && totals.Excess(node) >= kToDescend * most_ns) best = node;
  }
  return best;
}

Cause CauseAt(const Profile& profile, const Tree& tree, const char* view, const Totals& totals,
              NodeId node) {
  Cause cause{.view = view,
              .name = "GPU kernels",
              .stack = StackOf(profile, tree, node),
              .own_ns = totals.own[node],
              .peers_ns = totals.usual[node]};
  if (cause.stack.empty()) return cause;
  cause.name = &tree == &profile.code ? MostTellingFrame(cause.stack) : cause.stack.back();
  return cause;
}

// Whether the node says nothing about the cause, since everything is slower alike.
bool IsLikeTheRest(const Tree& tree, const Totals& totals, NodeId node, bool is_loop) {
  double own_excess_ns = totals.Excess(node);
  for (NodeId child = node + 1; is_loop && child < tree.size(); ++child) {
    if (tree[child].parent == node) own_excess_ns -= totals.Excess(child);
  }
  if (is_loop) return own_excess_ns < kToDescend * totals.Excess(node);
  const double usual_rest_ns = totals.usual[kRoot] - totals.usual[node];
  if (usual_rest_ns <= (1 - kWholeLoop) * totals.usual[kRoot]) return false;
  const double pace = (totals.own[kRoot] - totals.own[node]) / usual_rest_ns;
  return totals.usual[node] * (pace - 1) >= totals.Excess(node) / 2;
}

double CollectiveNsOf(const ProcessProfile& process) {
  IntervalUnion time;
  for (const Collective& item : process.collectives) time.Add(item.start_ps, item.end_ps);
  return ToNs(time.ps());
}

template <typename Value>
double MedianOfPeers(const Profile& profile, const Comparison& comparison, Value value) {
  std::vector<double> values;
  values.reserve(comparison.usual.size());
  for (const auto& peer : comparison.usual) {
    values.push_back(static_cast<double>(value(profile.processes[peer[0].process])));
  }
  return Median(std::move(values));
}

void PutBestFirst(std::vector<Cause>& causes, double lost_ns) {
  std::stable_partition(causes.begin(), causes.end(), [&](const Cause& cause) {
    return cause.own_ns - cause.peers_ns >= kWellExplained * lost_ns;
  });
}

}  // namespace

std::optional<KernelExcess> FindSlowKernels(const Profile& profile, const Comparison& with_peers,
                                            double lost_ns) {
  const ProcessProfile& process = profile.processes[with_peers.own[0].process];
  const std::optional<Totals> totals =
      CompareTrees(profile, with_peers, profile.kernels, &ProcessProfile::kernel_times, nullptr);
  if (!totals) return std::nullopt;
  // Kernels can explain only the share of the loss that falls after the history's part.
  const TimeUse& use = process.in_training;
  const double share = use.gpu_wall_ps() > 0 ? ToNs(use.gpu_wall_ps()) / ToNs(use.wall_ps) : 1;
  if (totals->Excess(kRoot) < kWellExplained * share * lost_ns) return std::nullopt;
  double unshared_ns = 0;
  for (const auto& [node, ps] : process.kernel_times) {
    unshared_ns += totals->usual[node] == 0 ? ToNs(ps) : 0;
  }
  const double usual_count =
      MedianOfPeers(profile, with_peers, [](const ProcessProfile& peer) { return peer.kernels; });
  const NodeId node = NodeWithExcess(profile.kernels, *totals, kRoot);
  return KernelExcess{
      .cause = CauseAt(profile, profile.kernels, "kernels", *totals, node),
      .is_more_work = unshared_ns >= kWellExplained * totals->Excess(kRoot) ||
                      static_cast<double>(process.kernels) > kMoreKernelsRatio * usual_count,
      .ratio = totals->own[kRoot] / std::max(totals->usual[kRoot], 1.0)};
}

std::optional<KernelExcess> FindStalledKernel(const Profile& profile, const Stall& stall) {
  const auto users = static_cast<double>(std::ranges::count_if(
      profile.processes, [](const ProcessProfile& one) { return !one.kernel_times.empty(); }));
  // Single runs of kernels are not kept. So this looks for a kernel whose longest run fits the
  // stall and no usual step, and in which the process has spent at least its even share of the
  // time.
  for (const auto& [node, ps] : profile.processes[stall.process].kernel_times) {
    const Durations& runs = profile.kernels[node].calls;
    const double usual_ns = runs.PercentileNs(50);
    const double excess_ns = runs.max_ns() - usual_ns;
    const double even_ns = runs.total_ns() / users;
    const bool fits = excess_ns >= kWellExplained * ToNs(stall.lost_ps) &&
                      runs.max_ns() <= ToNs(stall.ps()) &&
                      runs.max_ns() > ToNs(stall.ps() - stall.lost_ps);
    if (!fits || ToNs(ps) < std::max(even_ns, runs.max_ns())) {
      continue;
    }
    const std::string name = profile.LabelOf(profile.kernels[node]);
    return KernelExcess{.cause = {"kernels", name, {name}, runs.max_ns(), usual_ns}};
  }
  return std::nullopt;
}

std::vector<Cause> FindSlowCalls(const Profile& profile, const Comparison& with_peers,
                                 double lost_ns) {
  const ProcessProfile& process = profile.processes[with_peers.own[0].process];
  const bool waits_longer =
      CollectiveNsOf(process) > MedianOfPeers(profile, with_peers, CollectiveNsOf);
  std::vector<Cause> causes;
  const auto search = [&](const char* view, const Tree& tree, SelfTimes ProcessProfile::*times) {
    WaitingNodes waiting(profile, tree, process, waits_longer);
    const std::optional<Totals> totals = CompareTrees(profile, with_peers, tree, times, &waiting);
    if (!totals) return;
    const NodeId node = NodeWithExcess(tree, *totals, kRoot + 1);
    if (totals->Excess(node) < kMinExplained * lost_ns) return;
    const Excerpt& peer = with_peers.usual[0][0];
    const bool is_loop = TotalsOf(tree, profile.processes[peer.process].*times, nullptr)[node] >=
                         kWholeLoop * peer.ns();
    // A step's own scope is no news.
    if ((is_loop && &tree == &profile.scopes) || IsLikeTheRest(tree, *totals, node, is_loop))
      return;
    causes.push_back(CauseAt(profile, tree, view, *totals, node));
  };
  if (!process.code_is_sampled) {
    // A slow loader worker comes first, since it also makes the main thread wait.
    search("workers", profile.code, &ProcessProfile::worker_times);
    search("code", profile.code, &ProcessProfile::code_times);
  }
  search("scopes", profile.scopes, &ProcessProfile::scope_times);
  PutBestFirst(causes, lost_ns);
  return causes;
}

std::vector<Cause> FindStalledCalls(const Profile& profile, const Comparison& with_other_steps,
                                    double lost_ns) {
  std::vector<Cause> causes;
  for (const bool is_scopes : {false, true}) {
    const Tree& tree = is_scopes ? profile.scopes : profile.code;
    Totals totals{std::vector<double>(tree.size()), std::vector<double>(tree.size())};
    const auto add = [&](const Excerpt& excerpt, std::vector<double>& sums) {
      for (const ThreadTimeline& thread : profile.processes[excerpt.process].threads) {
        for (const TimedCall& call : thread.long_calls) {
          if (!thread.drives_job || call.is_scope != is_scopes) continue;
          // A call that holds whole steps, as the loop does, says nothing about one of them.
          const auto window = std::ranges::partition_point(
              excerpt.windows,
              [&](const Interval& one) { return one.end_ps <= call.start_ps + call.ps() / 2; });
          if (window == excerpt.windows.end()) continue;
          const double inside_ns = ToNs(call.OverlapPs(window->start_ps, window->end_ps));
          if (inside_ns >= kWholeLoop * ToNs(call.ps()))
            sums[call.node] += excerpt.per_step * inside_ns;
        }
      }
    };
    for (const Excerpt& excerpt : with_other_steps.own) add(excerpt, totals.own);
    for (const Excerpt& excerpt : with_other_steps.usual[0]) add(excerpt, totals.usual);
    // A call's time holds that of the waits inside it.
    WaitingNodes waiting(profile, tree, profile.processes[with_other_steps.own[0].process], false);
    std::vector<double> waited(tree.size());
    for (NodeId node = kRoot + 1; node < tree.size(); ++node) {
      if (totals.own[node] == 0 || !waiting.Contains(node)) continue;
      if (!waiting.Contains(tree[node].parent))
        waited[node] = std::max(0.0, totals.Excess(node));
      else
        totals.own[node] = 0;
    }
    tree.SumUpwards(waited);
    for (NodeId node = kRoot + 1; node < tree.size(); ++node) totals.own[node] -= waited[node];
    const NodeId node = NodeWithExcess(tree, totals, kRoot + 1);
    if (totals.Excess(node) < kMinExplained * lost_ns) continue;
    causes.push_back(CauseAt(profile, tree, is_scopes ? "scopes" : "code", totals, node));
  }
  PutBestFirst(causes, lost_ns);
  return causes;
}

}  // namespace planetrace::report::explain
