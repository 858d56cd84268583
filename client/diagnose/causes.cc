#include "client/diagnose/causes.h"

#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "proto/analysis/code_origin.h"

namespace planetrace::report {
namespace {

constexpr size_t kMaxPeersCompared = 15;
constexpr size_t kFramesShown = 3;
constexpr double kMinExplainedShare = 0.25;
constexpr double kShareToDescend = 0.6;  // A child that holds this much is the better answer.
// Counts of samples vary by about their square root. A difference must be this many times that.
constexpr double kMinSampleErrors = 3;

// The frame that a finding names. The standard library's frames mostly show only how it waits.
std::string MostTellingFrame(const std::vector<std::string>& stack) {
  const std::string* fallback = nullptr;
  for (auto name = stack.rbegin(); name != stack.rend(); ++name) {
    const std::string file = analysis::ParseFrameName(*name).file;
    if (file.empty()) continue;
    if (analysis::OriginOfPythonFile(file) != analysis::CodeOrigin::kStandardLibrary) return *name;
    if (fallback == nullptr) fallback = &*name;
  }
  if (fallback != nullptr) return *fallback;
  const auto native = std::find_if(stack.rbegin(), stack.rend(), [](const std::string& name) {
    return !IsRuntimeLibrary(SplitNativeName(name).library);
  });
  return native == stack.rend() ? stack.back() : *native;
}

std::vector<double> TotalsOf(const Tree& tree, const SelfTimes& times) {
  std::vector<double> totals(tree.size());
  for (const auto& [node, ps] : times) totals[node] += ToNs(ps);
  tree.SumUpwards(totals);
  return totals;
}

std::vector<double> MedianTotals(const Profile& profile, const Tree& tree,
                                 SelfTimes ProcessProfile::*times, const std::vector<int>& peers,
                                 const std::vector<double>& wanted) {
  std::vector<std::vector<double>> totals;
  const size_t stride = (peers.size() + kMaxPeersCompared - 1) / kMaxPeersCompared;
  for (size_t i = 0; i < peers.size(); i += stride) {
    const SelfTimes& peer_times = profile.processes[peers[i]].*times;
    // A peer that lacks this tracer is not one that spends no time.
    if (!peer_times.empty()) totals.push_back(TotalsOf(tree, peer_times));
  }
  if (totals.empty()) return wanted;
  std::vector<double> medians(tree.size());
  std::vector<double> values(totals.size());
  for (NodeId node = 0; node < tree.size(); ++node) {
    if (wanted[node] == 0) continue;
    for (size_t i = 0; i < totals.size(); ++i) values[i] = totals[i][node];
    medians[node] = Median(values);
  }
  return medians;
}

std::optional<Cause> FindCauseIn(const Profile& profile, const Tree& tree,
                                 SelfTimes ProcessProfile::*times, int process,
                                 const std::vector<int>& peers, double lost_ns) {
  const std::vector<double> own = TotalsOf(tree, profile.processes[process].*times);
  const std::vector<double> usual = MedianTotals(profile, tree, times, peers, own);
  const auto excess = [&](NodeId node) { return own[node] - usual[node]; };
  const bool is_kernels = &tree == &profile.kernels;
  NodeId best = is_kernels ? kRoot : kRoot + 1;
  for (NodeId node = best + 1; node < tree.size(); ++node) {
    if (excess(node) > excess(best)) best = node;
  }
  const double most_ns = excess(best);
  if (most_ns < kMinExplainedShare * lost_ns || most_ns <= 0) return std::nullopt;
  for (NodeId node = best + 1; node < tree.size(); ++node) {
    if (tree[node].parent == best && excess(node) >= kShareToDescend * most_ns) best = node;
  }

  Cause cause{.name = "GPU kernels",
              .stack = StackOf(profile, tree, best),
              .own_ns = own[best],
              .peers_ns = usual[best]};
  if (!cause.stack.empty()) cause.name = cause.stack.back();
  if (&tree != &profile.code) return cause;
  cause.name = MostTellingFrame(cause.stack);
  const ProcessProfile& own_process = profile.processes[process];
  cause.is_sampled = own_process.code_is_sampled || times == &ProcessProfile::gil_holder_times;
  const double error_ns = std::sqrt((own[best] + usual[best]) * own_process.sample_period_ns);
  if (cause.is_sampled && excess(best) < kMinSampleErrors * error_ns) return std::nullopt;
  return cause;
}

}  // namespace

std::vector<std::string> StackOf(const Profile& profile, const Tree& tree, NodeId node) {
  std::vector<std::string> stack;
  for (; node != kRoot; node = tree[node].parent) stack.push_back(profile.LabelOf(tree[node]));
  std::reverse(stack.begin(), stack.end());
  return stack;
}

std::string DescribeStack(const std::vector<std::string>& stack) {
  std::vector<std::string> frames;
  if (stack.size() > kFramesShown) frames.emplace_back("...");
  for (size_t i = stack.size() - std::min(stack.size(), kFramesShown); i < stack.size(); ++i) {
    frames.push_back(ShortFrameName(stack[i]));
  }
  return absl::StrJoin(frames, " > ");
}

std::optional<Cause> FindLoaderCause(const Profile& profile,
                                     std::span<const ProcessProfile> processes) {
  const Tree& code = profile.code;
  std::vector<double> totals(code.size());
  bool is_sampled = false;
  for (const ProcessProfile& process : processes) {
    for (const auto& [node, ps] : process.code_times) totals[node] += ToNs(ps);
    is_sampled = is_sampled || process.code_is_sampled;
  }
  code.SumUpwards(totals);
  NodeId best = kRoot;
  double most_ns = 0;
  for (NodeId node = kRoot + 1; node < code.size(); ++node) {
    if (totals[node] > most_ns &&
        absl::StrContains(profile.names[code[node].name], "/_utils/fetch.py:")) {
      best = node;
      most_ns = totals[node];
    }
  }
  if (best == kRoot) return std::nullopt;
  for (NodeId node = best + 1; node < code.size(); ++node) {
    if (code[node].parent == best && totals[node] >= kShareToDescend * most_ns) best = node;
  }
  Cause cause{.view = "code",
              .stack = StackOf(profile, code, best),
              .own_ns = totals[best],
              .is_sampled = is_sampled};
  cause.name = MostTellingFrame(cause.stack);
  return cause;
}

std::vector<Cause> FindCauses(const Profile& profile, int process, const std::vector<int>& peers,
                              double lost_ns) {
  std::vector<Cause> causes;
  // Kernels can explain only the share of the loss that falls after the history's part.
  const TimeUse& use = profile.processes[process].in_training;
  const double gpu_share = use.gpu_wall_ps() > 0 ? ToNs(use.gpu_wall_ps()) / ToNs(use.wall_ps) : 1;
  const auto loss_for = [&](absl::string_view view) {
    return view == "kernels" ? gpu_share * lost_ns : lost_ns;
  };
  const auto search = [&](const char* view, const Tree& tree, SelfTimes ProcessProfile::*times) {
    std::optional<Cause> cause = FindCauseIn(profile, tree, times, process, peers, loss_for(view));
    if (!cause) return;
    cause->view = view;
    causes.push_back(*std::move(cause));
  };
  // A slow GPU, a slow loader worker and a thread that keeps the GIL come first, since they also
  // make the main thread wait.
  search("kernels", profile.kernels, &ProcessProfile::kernel_times);
  search("workers", profile.code, &ProcessProfile::worker_times);
  search("gil", profile.code, &ProcessProfile::gil_holder_times);
  search("code", profile.code, &ProcessProfile::code_times);
  search("scopes", profile.scopes, &ProcessProfile::scope_times);
  std::stable_partition(causes.begin(), causes.end(), [&](const Cause& cause) {
    return cause.own_ns - cause.peers_ns >= loss_for(cause.view) / 2;
  });
  return causes;
}

}  // namespace planetrace::report
