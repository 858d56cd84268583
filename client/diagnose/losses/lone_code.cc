#include "client/diagnose/losses/lone_code.h"

#include <cmath>

#include "proto/analysis/code_origin.h"

namespace planetrace::report {
namespace {

constexpr size_t kMaxFlatPeersCompared = 15;
// How likely it may be that samples miss a function in all peers although they run it as much.
constexpr double kMaxChanceOfMissing = 0.005;

}  // namespace

std::optional<Cause> FindLoneCode(const Profile& profile, const ProcessProfile& process,
                                  const std::vector<int>& peers) {
  const Tree& code = profile.code;
  std::vector<double> own_ns(code.size());
  std::vector<double> peers_ns(code.size());
  for (const auto& [node, ps] : process.code_times) own_ns[node] += ToNs(ps);
  double compared = 0;
  for (const int i : peers) {
    const ProcessProfile& peer = profile.processes[i];
    if (peer.role != process.role || peer.code_times.empty()) continue;
    for (const auto& [node, ps] : peer.code_times) peers_ns[node] += ToNs(ps);
    if (++compared == kMaxFlatPeersCompared) break;
  }
  if (compared == 0) return std::nullopt;
  code.SumUpwards(own_ns);
  code.SumUpwards(peers_ns);
  const auto is_jobs = [&](NodeId node) {
    const std::string file = analysis::ParseFrameName(profile.names[code[node].name]).file;
    return !file.empty() && analysis::OriginOfPythonFile(file) == analysis::CodeOrigin::kJob;
  };
  NodeId best = kRoot;
  double most_ns = 0;
  double all_ns = 0;
  std::vector<bool> is_in_own(code.size());
  for (NodeId node = kRoot + 1; node < code.size(); ++node) {
    if (own_ns[node] == 0 || peers_ns[node] > 0) continue;
    is_in_own[node] = is_in_own[code[node].parent] || is_jobs(node);
    if (is_in_own[code[node].parent] || !is_in_own[node]) continue;
    all_ns += own_ns[node];
    if (own_ns[node] > most_ns) std::tie(best, most_ns) = std::pair(node, own_ns[node]);
  }
  if (best == kRoot || most_ns < all_ns * 2 / 3) return std::nullopt;
  if (process.code_is_sampled &&
      std::pow(compared + 1, -most_ns / process.sample_period_ns) > kMaxChanceOfMissing) {
    return std::nullopt;
  }
  for (NodeId node = best + 1; node < code.size(); ++node) {
    if (code[node].parent == best && own_ns[node] >= most_ns * 2 / 3 && is_jobs(node)) best = node;
  }
  return Cause{.view = "code",
               .name = profile.names[code[best].name],
               .stack = StackOf(profile, code, best),
               .own_ns = own_ns[best],
               .is_sampled = process.code_is_sampled};
}

}  // namespace planetrace::report
