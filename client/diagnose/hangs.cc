#include "client/diagnose/hangs.h"

#include <map>
#include <optional>
#include <set>

#include "absl/strings/match.h"
#include "client/diagnose/causes.h"
#include "proto/analysis/rank_list.h"
#include "re2/re2.h"

namespace planetrace::report {
namespace {

// The collective that the process is in when the window closes, or null.
const Collective* OpenCollectiveOf(const ProcessProfile& process) {
  const Collective& open = process.unfinished;
  const bool is_open = open.ps() > 0 && (process.collectives.empty() ||
                                         process.collectives.back().start_ps < open.end_ps);
  return is_open ? &open : nullptr;
}

// If an earlier collective of the same name took longer and still finished, this one may only be
// slow.
bool OutlastsItsKind(const ProcessProfile& process, const Collective& open) {
  return std::none_of(
      process.collectives.begin(), process.collectives.end(),
      [&](const Collective& item) { return item.name == open.name && item.ps() > open.ps(); });
}

// Whether a call of this name, or one that it makes directly, can block until other ranks come.
// Reading a result from the GPU does, if a collective is queued before it.
bool WaitsForPeers(const Profile& profile, const LongCall& call) {
  static const LazyRE2 kWaiting = {
      R"((?i)distributed|backward|barrier|broadcast|bcast|all_?(reduce|gather|to_?all))"
      R"(|reduce_?scatter|synchronize|block_until_ready)"
      R"(|^<built-in(>| method) (\w+\.)*(item|tolist|cpu|wait)\b)"};
  const auto matches = [&](NodeId id) {
    const std::string& name = profile.names[profile.code[id].name];
    return RE2::PartialMatch(ShortFrameName(name), *kWaiting);
  };
  // Samples show no built-in, so a wait in FSDP or a pipeline ends in a frame of any name.
  return call.wait == LongCall::Wait::kShown || matches(call.node) ||
         matches(profile.code[call.node].parent) ||
         absl::StrContains(profile.names[profile.code[call.node].name], "/torch/distributed/");
}

// The Python call that the process has been in for nearly all of the window, and still is in at the
// end, or kRoot. Many calls that add up to as much are progress.
NodeId FrozenIn(const Profile& profile, const ProcessProfile& process) {
  constexpr double kMinFrozenShare = 0.8;
  const LongCall& call = process.last_long_call;
  const double min_ns = kMinFrozenShare * ToNs(profile.window.ps());
  const int64_t end_ps = std::min(process.seen.end_ps, profile.window.end_ps);
  if (ToNs(call.ps()) < min_ns || call.end_ps < end_ps - profile.window.ps() / 50) return kRoot;
  const bool calls_nothing = std::any_of(
      process.code_times.begin(), process.code_times.end(),
      [&](const auto& time) { return time.first == call.node && ToNs(time.second) >= min_ns; });
  return calls_nothing ? call.node : kRoot;
}

bool IsFrozenInWait(const Profile& profile, const ProcessProfile& process) {
  return FrozenIn(profile, process) != kRoot && WaitsForPeers(profile, process.last_long_call);
}

// A rank that is itself waiting may be waiting for one that was not captured, so it is not blamed.
bool MayWaitForUnseen(const Profile& profile, const Job& job, const ProcessProfile& process) {
  const LongCall& call = process.last_long_call;
  // Nor is one whose samples cannot tell a wait for its GPU from a loop.
  if (call.wait == LongCall::Wait::kPossible && FrozenIn(profile, process) != kRoot) return true;
  return !job.is_whole && call.node != kRoot && WaitsForPeers(profile, call);
}

// A rank with no agent shows no collective, so only a long call that is no wait puts it elsewhere.
bool MayBeInUnseenCollective(const Profile& profile, const ProcessProfile& process) {
  const LongCall& call = process.last_long_call;
  return process.no_agent && (call.node == kRoot || WaitsForPeers(profile, call));
}

// A gap in its samples makes one long wait look like several.
bool MostlyWaits(const Profile& profile, const ProcessProfile& process) {
  const LongCall& call = process.last_long_call;
  if (process.samples == 0 || call.node == kRoot || !WaitsForPeers(profile, call)) return false;
  return std::ranges::any_of(process.code_times, [&](const auto& time) {
    return time.first == call.node && time.second >= profile.window.ps() / 2;
  });
}

// Whether the ranks in `open` can be waiting for this process, which is in no collective.
bool IsAwaited(const Job& job, const ProcessProfile& process, const Collective& open,
               int64_t communicator_size, bool is_only_communicator) {
  const std::vector<Collective>& done = process.collectives;
  if (open.communicator == 0) {
    // Nothing says who belongs. One that goes on finishing collectives is busy in another group.
    return done.empty() || done.back().start_ps < open.start_ps + open.ps() / 2;
  }
  bool belongs = communicator_size > 0 ? communicator_size >= job.world_size : is_only_communicator;
  for (const Collective& item : done) {
    if (item.communicator != open.communicator) continue;
    belongs = true;
    const bool has_been_there = item.name == open.name && item.sequence >= open.sequence;
    if (open.sequence != Collective::kNoSequence && has_been_there) return false;
  }
  return belongs;
}

// The ranks that the stuck processes can be waiting for: the peer of each send or receive, and the
// members of each collective's group. There is no answer if the members are not known.
std::optional<std::set<int>> PartnersOf(const Profile& profile, const std::vector<int>& stuck) {
  const std::vector<int> members =
      analysis::ParseRankList(profile.names[profile.processes[stuck[0]].unfinished.members]);
  if (members.empty()) return std::nullopt;
  std::set<int> partners;
  bool has_collective = false;
  for (const int i : stuck) {
    const Collective& open = profile.processes[i].unfinished;
    if (!analysis::IsPointToPoint(profile.names[open.name])) {
      has_collective = true;
    } else if (open.peer >= 0 && open.peer < std::ssize(members)) {
      partners.insert(members[open.peer]);
    }
  }
  if (has_collective) partners.insert(members.begin(), members.end());
  return partners;
}

// Whether the process has entered that collective of a group that it belongs to. Each pair of ranks
// counts its own transfers, so their numbers say nothing here.
bool HasEntered(const Profile& profile, const ProcessProfile& process, const Collective& open) {
  if (open.sequence == Collective::kNoSequence ||
      analysis::IsPointToPoint(profile.names[open.name])) {
    return false;
  }
  return std::ranges::any_of(process.groups,
                             [&](const analysis::Group& group) {
                               return group.communicator == open.communicator &&
                                      group.last_entered >= open.sequence;
                             }) ||
         std::ranges::any_of(process.collectives, [&](const Collective& item) {
           return item.communicator == open.communicator && item.name == open.name &&
                  item.sequence >= open.sequence;
         });
}

// Whether nothing shows that the job has subgroups.
bool UsesOnly(const Profile& profile, const Job& job, uint64_t communicator) {
  const auto is_other = [&](const Collective& item) {
    return item.ps() > 0 && item.communicator != communicator;
  };
  return std::none_of(job.members.begin(), job.members.end(), [&](int i) {
    const ProcessProfile& process = profile.processes[i];
    return is_other(process.unfinished) ||
           std::any_of(process.collectives.begin(), process.collectives.end(), is_other);
  });
}

// Finds ranks in collectives that have been open for long, and still are when the window closes.
std::vector<Hang> FindOpenCollectives(const Profile& profile, const Job& job) {
  const int64_t long_ps = std::max(LongCall::kMinPs, profile.window.ps() / 4);
  std::map<uint64_t, std::vector<int>> stuck_by_communicator;
  std::vector<int> outside;
  size_t stuck_count = 0;
  for (const int i : job.members) {
    const ProcessProfile& process = profile.processes[i];
    const Collective* open = OpenCollectiveOf(process);
    if (open != nullptr && open->ps() >= long_ps && OutlastsItsKind(process, *open)) {
      stuck_by_communicator[open->communicator].push_back(i);
      ++stuck_count;
    } else if (open == nullptr && process.events + process.samples > 0 &&
               !MayWaitForUnseen(profile, job, process) &&
               !MayBeInUnseenCollective(profile, process)) {
      outside.push_back(i);
    }
  }
  std::vector<Hang> hangs;
  for (const auto& [communicator, stuck] : stuck_by_communicator) {
    const ProcessProfile& first = profile.processes[stuck[0]];
    std::vector<double> stuck_ns;
    for (const int i : stuck) stuck_ns.push_back(ToNs(profile.processes[i].unfinished.ps()));
    Hang found{stuck, {}, profile.names[first.unfinished.name], Median(stuck_ns)};
    const int64_t size = first.unfinished_members;
    const bool is_only = stuck_by_communicator.size() == 1 && UsesOnly(profile, job, communicator);
    const bool all_have_entered = size > 0 && std::ssize(stuck) >= size;
    const std::optional<std::set<int>> partners = PartnersOf(profile, stuck);
    for (const int i : outside) {
      const ProcessProfile& process = profile.processes[i];
      const bool is_awaited =
          partners && process.rank != kNoRank
              ? partners->contains(process.rank) && !HasEntered(profile, process, first.unfinished)
              : IsAwaited(job, process, first.unfinished, size, is_only);
      if (!all_have_entered && is_awaited) found.absent.push_back(i);
    }
    // A rank that entered before the capture began shows only its stack. It is taken to wait with
    // the rest if some other rank is plainly elsewhere.
    const auto waiting = std::stable_partition(
        found.absent.begin(), found.absent.end(),
        [&](int i) { return !IsFrozenInWait(profile, profile.processes[i]); });
    if (waiting != found.absent.begin()) {
      found.stuck.insert(found.stuck.end(), waiting, found.absent.end());
      found.absent.erase(waiting, found.absent.end());
    }
    // If few wait and many do not, it is the few that are out of step.
    const bool has_culprits = !found.absent.empty() && found.absent.size() <= found.stuck.size();
    if (has_culprits || (stuck_count == job.members.size() && hangs.empty())) {
      hangs.push_back(std::move(found));
    }
  }
  return hangs;
}

// A job that hung before the capture began shows nothing but stacks. Those that wait need not all
// be in one call.
std::vector<Hang> FindFrozenStacks(const Profile& profile, const Job& job) {
  std::map<NodeId, std::vector<int>> places;
  Hang found;
  for (const int i : job.members) {
    const ProcessProfile& process = profile.processes[i];
    if (!process.steps.empty()) return {};
    if (process.code_times.empty()) continue;
    if (IsFrozenInWait(profile, process)) {
      places[process.last_long_call.node].push_back(i);
      found.stuck.push_back(i);
    } else if (OpenCollectiveOf(process) == nullptr && !MayWaitForUnseen(profile, job, process) &&
               !MostlyWaits(profile, process) &&
               IsAwaited(job, process, {profile.window}, 0, /*is_only_communicator=*/true)) {
      found.absent.push_back(i);
    }
  }
  if (found.absent.empty() || found.absent.size() > found.stuck.size()) return {};
  const auto& [node, most] = *std::max_element(places.begin(), places.end(), [](auto& a, auto& b) {
    return a.second.size() < b.second.size();
  });
  found.place = DescribeStack(StackOf(profile, profile.code, node));
  if (places.size() > 1) found.place += " or a call like it";
  found.ns = ToNs(profile.processes[most[0]].last_long_call.ps());
  return {found};
}

}  // namespace

std::vector<Hang> FindHangs(const Profile& profile, const Job& job) {
  std::vector<Hang> hangs = FindOpenCollectives(profile, job);
  return hangs.empty() ? FindFrozenStacks(profile, job) : hangs;
}

bool CanShowHang(const Profile& profile, const Job& job) {
  const auto shows_waits = [&](int i) {
    const ProcessProfile& process = profile.processes[i];
    const auto says_progress = [](const analysis::Group& group) { return group.last_entered >= 0; };
    return !process.code_times.empty() || process.unfinished.ps() > 0 ||
           std::ranges::any_of(process.groups, says_progress) ||
           std::any_of(process.collectives.begin(), process.collectives.end(),
                       [](const Collective& item) { return item.device < 0; });
  };
  return profile.window.ps() >= LongCall::kMinPs &&
         std::count_if(job.members.begin(), job.members.end(), shows_waits) >= 2;
}

}  // namespace planetrace::report
