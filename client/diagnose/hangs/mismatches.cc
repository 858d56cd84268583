#include "client/diagnose/hangs/mismatches.h"

#include <span>

namespace planetrace::report::hang {
namespace {

// A host runs ahead of its GPU, so the call that went wrong need not be its last.
constexpr size_t kRecentCalls = 64;

// The calls of all members under one sequence number.
struct Ballot {
  std::map<int, const Collective*> calls;  // By member.
  bool is_unfinished = false;
  bool is_only_queued = false;
};

using Ballots = std::map<std::pair<Lane, int64_t>, Ballot>;

void AddCallsOf(const Profile& profile, const Standing& standing, int index, Counts& counts,
                Ballots& ballots) {
  const Member& member = standing.members[index];
  const ProcessProfile& process = profile.processes[member.process];
  const auto add = [&](const Collective& call, bool is_open, bool is_queued) {
    const Lane lane = counts.LaneOf(call);
    if (call.communicator == 0 || call.sequence < 0 || lane.kind != Lane::Kind::kCollectives)
      return;
    Ballot& ballot = ballots[{lane, call.sequence}];
    // The parts of a coalesced collective share a number. The first speaks for them.
    ballot.calls.try_emplace(index, &call);
    ballot.is_unfinished |= is_open || (is_queued && member.is_still);
    ballot.is_only_queued |= is_queued;
  };
  const bool has_queued =
      std::ranges::any_of(process.series, &analysis::CollectiveSeries::is_only_queued);
  const size_t recent = std::min(process.collectives.size(), kRecentCalls);
  for (const Collective& call : std::span(process.collectives).last(recent)) {
    add(call, false, has_queued && call.ps() == 0 && !process.has_more_collectives);
  }
  for (const analysis::CollectiveSeries& series : process.series) {
    add(series.last, false, series.is_only_queued);
  }
  for (const OpenCollective& call : member.open) add(call, true, false);
}

// Whether the members of such a collective must all give the same size.
bool HasOneSize(const Profile& profile, const Collective& call) {
  static const LazyRE2 kEven = {"(?i)reduce|broadcast|all_?gather"};
  return RE2::PartialMatch(profile.names[call.name], *kEven);
}

std::vector<Meeting> SidesOf(const Profile& profile, const Ballot& ballot) {
  const Collective& first = *ballot.calls.begin()->second;
  bool compares_sizes = true;
  bool compares_types = true;
  bool is_alike = true;
  for (const auto& [member, call] : ballot.calls) {
    compares_sizes = compares_sizes && call->bytes >= 0;
    compares_types = compares_types && call->type != kNoName;
    is_alike = is_alike && call->name == first.name && call->bytes == first.bytes &&
               call->type == first.type;
  }
  if (is_alike) return {};
  std::map<std::tuple<NameId, int64_t, NameId>, Meeting> by_call;
  absl::flat_hash_map<NameId, bool> has_one_size;
  for (const auto& [member, call] : ballot.calls) {
    const auto [entry, is_new] = has_one_size.try_emplace(call->name);
    if (is_new) entry->second = HasOneSize(profile, *call);
    const bool by_size = compares_sizes && entry->second;
    Meeting& side =
        by_call[{call->name, by_size ? call->bytes : 0, compares_types ? call->type : kNoName}];
    if (side.waiting.empty()) side.call = *call;
    side.basis = ballot.is_only_queued ? Meeting::Basis::kQueued : Meeting::Basis::kOpen;
    side.waiting.push_back(member);
  }
  std::vector<Meeting> sides;
  sides.reserve(by_call.size());
  for (auto& [call, side] : by_call) sides.push_back(std::move(side));
  std::ranges::sort(sides, {}, [](const Meeting& side) {
    return std::pair(-std::ssize(side.waiting), side.waiting[0]);
  });
  return sides;
}

}  // namespace

std::vector<std::vector<Meeting>> FindMismatches(const Profile& profile, const Standing& standing,
                                                 Counts& counts) {
  Ballots ballots;
  for (int i = 0; i < std::ssize(standing.members); ++i) {
    AddCallsOf(profile, standing, i, counts, ballots);
  }
  std::vector<std::vector<Meeting>> found;
  for (const auto& [number, ballot] : ballots) {
    if (!ballot.is_unfinished) continue;
    std::vector<Meeting> sides = SidesOf(profile, ballot);
    if (sides.size() < 2) continue;
    sides[0].unseen = counts.CommunicatorOf(number.first.communicator).unseen;
    found.push_back(std::move(sides));
  }
  std::ranges::stable_sort(found, {}, [](const auto& sides) { return sides[0].call.start_ps; });

  std::vector<bool> is_taken(standing.members.size());
  std::vector<std::vector<Meeting>> first;
  for (std::vector<Meeting>& sides : found) {
    bool follows = false;
    for (const Meeting& side : sides) {
      for (const int member : side.waiting) {
        follows = follows || is_taken[member];
        is_taken[member] = true;
      }
    }
    if (!follows) first.push_back(std::move(sides));
  }
  return first;
}

}  // namespace planetrace::report::hang
