#include "client/diagnose/hangs/counts.h"

#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "proto/analysis/rank_list.h"

namespace planetrace::report::hang {
namespace {

void Raise(std::optional<int64_t>& highest, int64_t sequence) {
  if (sequence >= 0) highest = std::max(highest.value_or(0), sequence);
}

}  // namespace

Counts::Counts(const Profile& profile, const Job& job, const Standing& standing)
    : profile_(profile),
      job_(job),
      member_count_(static_cast<int>(standing.members.size())),
      counts_(standing.members.size()) {
  for (int member = 0; member < member_count_; ++member) {
    const ProcessProfile& process = profile.processes[standing.members[member].process];
    if (process.rank != kNoRank) member_of_rank_[process.rank] = member;
    for (const analysis::Group& group : process.groups) {
      claims_[group.communicator].push_back({member, &group});
      if (group.last_entered >= 0) numbered_together_.insert(group.communicator);
    }
  }
  for (int member = 0; member < member_count_; ++member) {
    Add(member, profile.processes[standing.members[member].process]);
  }
}

void Counts::Add(int member, const ProcessProfile& process) {
  std::map<Lane, Count>& counts = counts_[member];
  for (const analysis::Group& group : process.groups) {
    if (group.last_entered < 0) continue;
    Count& count = counts[{group.communicator}];
    Raise(count.entered, group.last_entered);
    Raise(count.finished, group.last_finished);
  }
  for (const analysis::CollectiveSeries& series : process.series) {
    Count& count = counts[LaneOf(series.last)];
    Raise(count.entered, series.last.sequence);
    if (!series.is_only_queued) Raise(count.finished, series.last.sequence);
  }
  for (const OpenCollective& item : process.open) {
    Count& count = counts[LaneOf(item)];
    Raise(count.entered, item.sequence);
    count.has_open = true;
    // gloo's collectives can finish out of order.
    if (item.sequence >= 0 && count.finished >= item.sequence) count.finished = item.sequence - 1;
  }
}

Lane Counts::LaneOf(const Collective& item) {
  const auto [entry, is_new] = kinds_.try_emplace(item.name, Lane::Kind::kCollectives);
  if (is_new && IsTransfer(profile_, item)) {
    const bool sends = absl::StrContains(absl::AsciiStrToLower(profile_.names[item.name]), "send");
    entry->second = sends ? Lane::Kind::kSends : Lane::Kind::kReceives;
  }
  if (entry->second != Lane::Kind::kCollectives) {
    return {item.communicator, entry->second, kNoName, item.peer};
  }
  const bool is_apart = item.sequence >= 0 && !numbered_together_.contains(item.communicator);
  return {item.communicator, Lane::Kind::kCollectives, is_apart ? item.name : kNoName};
}

Counts::Count Counts::Of(int member, const Lane& lane) const {
  const auto found = counts_[member].find(lane);
  return found == counts_[member].end() ? Count() : found->second;
}

const Communicator& Counts::CommunicatorOf(uint64_t id) {
  const auto [entry, is_new] = communicators_.try_emplace(id);
  Communicator& result = entry->second;
  if (!is_new) return result;
  const auto place = [&](int member, int rank) {
    result.members.push_back(member);
    if (rank < 0) return;
    result.member_at[rank] = member;
    result.rank_of[member] = rank;
  };
  const auto found = claims_.find(id);
  const std::vector<Claim> claims = found == claims_.end() ? std::vector<Claim>() : found->second;
  NameId listed = kNoName;
  int size = 0;
  for (const Claim& claim : claims) {
    if (claim.group->members != kNoName) listed = claim.group->members;
    size = std::max(size, claim.group->size);
  }

  const std::vector<int> ranks = analysis::ParseRankList(profile_.names[listed]);
  if (!ranks.empty() && !member_of_rank_.empty()) {
    for (int i = 0; i < std::ssize(ranks); ++i) {
      const auto member = member_of_rank_.find(ranks[i]);
      if (member != member_of_rank_.end()) place(member->second, i);
    }
    result.unseen = static_cast<int>(ranks.size() - result.members.size());
    return result;
  }
  for (const Claim& claim : claims) place(claim.member, claim.group->own_rank);
  const bool may_be_world = size > 0 ? size > std::ssize(claims) && size >= job_.world_size
                                     : id == 0 || HasOneCommunicator();
  if (may_be_world) {
    result.members.resize(member_count_);
    std::iota(result.members.begin(), result.members.end(), 0);
  }
  const bool job_is_whole = job_.is_whole && member_count_ == std::ssize(job_.members);
  result.unseen = size > 0 ? std::max(size - static_cast<int>(result.members.size()), 0)
                           : static_cast<int>(!job_is_whole);
  return result;
}

}  // namespace planetrace::report::hang
