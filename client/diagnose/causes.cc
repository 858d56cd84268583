#include "client/diagnose/causes.h"

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "client/diagnose/explain/stack_traits.h"

namespace planetrace::report {
namespace {

constexpr size_t kFramesShown = 3;
constexpr double kShareToDescend = 0.6;  // A child that holds this much is the better answer.

}  // namespace

std::vector<std::string> StackOf(const Profile& profile, const Tree& tree, NodeId node) {
  std::vector<std::string> stack;
  for (; node != kRoot; node = tree[node].parent) stack.push_back(profile.LabelOf(tree[node]));
  std::reverse(stack.begin(), stack.end());
  return stack;
}

std::string MostTellingFrame(std::span<const std::string> stack) {
  std::string best;
  explain::Owner best_owner = explain::Owner::kRuntime;
  for (const std::string& frame : stack) {
    const explain::Owner owner = explain::OwnerOfLabel(frame);
    if (owner < best_owner) continue;
    best = frame;
    best_owner = owner;
  }
  return best;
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
  const NodeId fetch = best;
  for (NodeId node = best + 1; node < code.size(); ++node) {
    if (code[node].parent == best && totals[node] >= kShareToDescend * most_ns) best = node;
  }
  Cause cause{.view = "code",
              .stack = StackOf(profile, code, best),
              .own_ns = totals[best],
              .is_sampled = is_sampled};
  // The frames above the loader's are the training loop, which does not make the batches.
  cause.name =
      MostTellingFrame(std::span(cause.stack).subspan(StackOf(profile, code, fetch).size() - 1));
  return cause;
}

}  // namespace planetrace::report
