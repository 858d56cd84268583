#include "client/diagnose/losses/host_while_idle.h"

#include <array>
#include <map>

#include "client/scan/gpu_time.h"

namespace planetrace::report {
namespace {

// A callee is named in place of its caller if it has this share of all time in the job's own code.
constexpr double kIdleShareToDescend = 1.0 / 3;

// The times of one kind of work, summed over GPUs.
struct IdleSums {
  double ns = 0;
  std::map<NodeId, double> scope_ns;
  std::map<NodeId, double> frame_ns;
};

Cause IdlePlaceAt(const Profile& profile, const Tree& tree, NodeId node, double ns) {
  return {.view = &tree == &profile.code ? "code" : "scopes",
          .name = profile.LabelOf(tree[node]),
          .stack = StackOf(profile, tree, node),
          .own_ns = ns};
}

// The name with the most time, under the parents that it has most often.
std::optional<Cause> CommonestScope(const Profile& profile, const std::map<NodeId, double>& times) {
  std::map<NameId, double> by_name;
  for (const auto& [node, ns] : times) by_name[profile.scopes[node].name] += ns;
  const auto merit = [&](const std::pair<const NodeId, double>& time) {
    return std::pair(by_name[profile.scopes[time.first].name], time.second);
  };
  const auto most = std::ranges::max_element(times, {}, merit);
  if (most == times.end()) return std::nullopt;
  return IdlePlaceAt(profile, profile.scopes, most->first, merit(*most).first);
}

// The innermost Python function that holds much of the time, with all that it calls.
std::optional<Cause> HeaviestFrame(const Profile& profile, const std::map<NodeId, double>& times) {
  if (times.empty()) return std::nullopt;
  const Tree& code = profile.code;
  std::vector<double> totals(code.size());
  for (const auto& [node, ns] : times) totals[node] += ns;
  code.SumUpwards(totals);
  std::vector<NodeId> heaviest_child(code.size(), kRoot);
  for (NodeId node = kRoot + 1; node < code.size(); ++node) {
    NodeId& child = heaviest_child[code[node].parent];
    if (child == kRoot || totals[node] > totals[child]) child = node;
  }
  NodeId best = heaviest_child[kRoot];
  for (NodeId node = best; node != kRoot && totals[node] >= kIdleShareToDescend * totals[kRoot];
       node = heaviest_child[node]) {
    if (!analysis::ParseFrameName(profile.names[code[node].name]).file.empty()) best = node;
  }
  return IdlePlaceAt(profile, code, best, totals[best]);
}

}  // namespace

std::vector<IdlePart> SplitIdleTime(const Profile& profile,
                                    std::span<const ProcessProfile> processes) {
  const GpuSplit split = SplitWorkingGpuTime(profile, processes);
  if (!(split.idle_ns > 0)) return {};
  std::array<IdleSums, kHostWorkCount> sums;
  bool is_sampled = false;
  for (const ProcessProfile& process : processes) {
    const GpuSplit own = SplitWorkingGpuTime(profile, {&process, 1});
    double known_ns = 0;
    for (const IdleTime& time : process.signs.idle_times) known_ns += ToNs(time.ps);
    if (own.gpus == 0 || known_ns == 0) continue;
    // The scan may draw the ends of training a little wider, since it does not know them yet.
    const double weight = std::min(1.0, own.idle_ns / known_ns) * own.gpus / split.gpus;
    is_sampled = is_sampled || process.signs.idle_code_is_sampled;
    for (const IdleTime& time : process.signs.idle_times) {
      IdleSums& sum = sums[static_cast<size_t>(time.work)];
      sum.ns += weight * ToNs(time.ps);
      if (time.node == kRoot) continue;
      (time.is_frame ? sum.frame_ns : sum.scope_ns)[time.node] += weight * ToNs(time.ps);
    }
  }
  std::vector<IdlePart> parts;
  double unknown_ns = split.idle_ns;
  for (size_t i = 0; i < kHostWorkCount; ++i) {
    if (sums[i].ns == 0) continue;
    unknown_ns -= sums[i].ns;
    std::optional<Cause> place = CommonestScope(profile, sums[i].scope_ns);
    if (std::optional<Cause> frame = HeaviestFrame(profile, sums[i].frame_ns);
        frame && (!place || frame->own_ns >= kIdleShareToDescend * place->own_ns)) {
      place = std::move(frame);
      place->is_sampled = is_sampled;
    }
    parts.push_back({static_cast<HostWork>(i), sums[i].ns, sums[i].ns / split.idle_ns, place});
  }
  if (unknown_ns >= 1) parts.push_back({std::nullopt, unknown_ns, unknown_ns / split.idle_ns});
  std::ranges::stable_sort(parts, std::greater(), &IdlePart::ns);
  return parts;
}

const char* PhraseFor(std::optional<HostWork> work) {
  constexpr std::array<const char*, kHostWorkCount> kPhrases = {
      "loads batches",    "collects garbage", "compiles",          "synchronizes",
      "allocates memory", "launches kernels", "runs its own code", "is ahead of the GPU"};
  return work ? kPhrases[static_cast<size_t>(*work)] : "was not recorded";
}

}  // namespace planetrace::report
