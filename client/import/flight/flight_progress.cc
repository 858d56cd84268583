#include "client/import/flight/flight_progress.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/import/torch_names.h"
#include "proto/xplane/frame.h"

namespace planetrace {
namespace {

// A dump that a timeout brought about is written within this long of it.
constexpr int64_t kDumpAfterTimeoutNs = int64_t{60} * 1'000'000'000;

// A ring may be empty because only open entries were asked for, or its recorder was off. If the
// other rings rule out both, its rank has entered nothing yet.
void FindRanksThatNeverBegan(FlightRun run) {
  bool has_full_rings = false;
  std::optional<std::string> default_group;
  std::set<std::string> entered_by_all;
  for (const FlightDump* dump : run) {
    has_full_rings = has_full_rings || dump->is_whole || dump->overwritten_entries > 0;
    for (const FlightGroup& group : dump->groups) {
      if (group.is_default) default_group = group.name;
      if (group.last_finished_by_all != kNotInDump) entered_by_all.insert(group.name);
    }
  }
  for (FlightDump* dump : run) {
    if (!dump->shows_nothing || !has_full_rings) continue;
    // PyTorch may list a group only once it has been used.
    if (dump->groups.empty() && default_group && dump->rank != kNoRank) {
      dump->groups.push_back({.name = *default_group, .is_default = true});
    }
    dump->is_whole =
        std::none_of(dump->groups.begin(), dump->groups.end(),
                     [&](const FlightGroup& group) { return entered_by_all.contains(group.name); });
  }
}

int32_t ShareMembers(FlightRun run) {
  absl::flat_hash_map<std::string, std::shared_ptr<const FlightMembers>> listed;
  int32_t world_size = 0;
  int32_t highest_rank = kNoRank;
  for (const FlightDump* dump : run) {
    highest_rank = std::max(highest_rank, dump->rank);
    for (const FlightGroup& group : dump->groups) {
      if (group.members == nullptr) continue;
      listed.try_emplace(group.name, group.members);
      world_size = std::max(world_size, group.members->highest + 1);
    }
  }
  if (world_size > 0) world_size = std::max(world_size, highest_rank + 1);
  // Every rank is in the default group, so at the least all up to the highest that left a dump.
  FlightMembers all{std::vector<int>(std::max(world_size, highest_rank + 1))};
  std::iota(all.ranks.begin(), all.ranks.end(), 0);
  all.text = GroupRanksText(all.ranks);
  const auto world = all.ranks.empty() ? nullptr : std::make_shared<FlightMembers>(std::move(all));
  for (FlightDump* dump : run) {
    for (FlightGroup& group : dump->groups) {
      if (group.members == nullptr) group.members = listed[group.name];
      if (group.members == nullptr && group.is_default) group.members = world;
      const absl::string_view ranks = group.members ? group.members->text : absl::string_view();
      // Groups that were split from one may share a name.
      group.communicator = uint64_t{Crc32(group.name)} << 31 ^ Crc32(ranks) ^ uint64_t { 1 } << 62;
      if (group.members != nullptr && dump->rank != kNoRank) {
        group.own_index = IndexInGroup(group.members->ranks, dump->rank);
      }
    }
  }
  return world_size;
}

// PyTorch names groups by a count as well, so both counts are in the order of their making.
void MatchStatusesByOrder(FlightDump& dump) {
  std::map<int64_t, FlightGroup*> by_name;
  for (FlightGroup& group : dump.groups) {
    if (int64_t number = 0; absl::SimpleAtoi(group.name, &number)) by_name[number] = &group;
  }
  const auto agrees = [](const auto& named, const auto& status) {
    return named.second->local_id == kNotInDump || named.second->local_id == status.first;
  };
  if (by_name.size() != dump.groups.size() ||
      !std::equal(by_name.begin(), by_name.end(), dump.statuses.begin(), dump.statuses.end(),
                  agrees)) {
    return;
  }
  auto status = dump.statuses.begin();
  for (const auto& [name, group] : by_name) group->local_id = (status++)->first;
}

// Members that have statuses for the same numbers have made their groups alike.
void MatchStatuses(FlightRun run) {
  const auto checksum_of = [](const FlightDump& dump) {
    uint32_t checksum = 0;
    for (const auto& [id, status] : dump.statuses)
      checksum = Crc32(absl::StrCat(id, " "), checksum);
    return checksum;
  };
  absl::flat_hash_map<std::pair<uint32_t, uint64_t>, int64_t> local_ids;
  for (FlightDump* dump : run) {
    MatchStatusesByOrder(*dump);
    const uint32_t checksum = checksum_of(*dump);
    for (const FlightGroup& group : dump->groups) {
      if (group.local_id != kNotInDump) local_ids[{checksum, group.communicator}] = group.local_id;
    }
  }
  for (FlightDump* dump : run) {
    const uint32_t checksum = checksum_of(*dump);
    for (FlightGroup& group : dump->groups) {
      const auto found = local_ids.find({checksum, group.communicator});
      if (group.local_id == kNotInDump && found != local_ids.end()) group.local_id = found->second;
    }
  }
}

// What the entries of all members show of one group.
struct SharedProgress {
  bool has_transfers = false;
  bool counts_transfers = false;
  std::set<int64_t> status_lags;  // How far a member's status is behind its last entry's number.

  // If members differ in it, or it is any other, statuses count something besides collectives.
  std::optional<int64_t> StatusLag() const {
    const bool is_clear = !has_transfers && status_lags.size() == 1 && *status_lags.begin() >= 0 &&
                          *status_lags.begin() <= 1;
    return is_clear ? std::optional(*status_lags.begin()) : std::nullopt;
  }
};

void TakeProgressFromStatuses(FlightRun run) {
  absl::flat_hash_map<uint64_t, SharedProgress> shown;
  for (const FlightDump* dump : run) {
    for (const FlightGroup& group : dump->groups) {
      SharedProgress& all = shown[group.communicator];
      all.has_transfers = all.has_transfers || group.has_transfers;
      all.counts_transfers = all.counts_transfers || group.counts_transfers;
      const auto status = dump->statuses.find(group.local_id);
      if (status != dump->statuses.end() && group.last_entered != kNotInDump) {
        all.status_lags.insert(group.last_entered - status->second.enqueued);
      }
    }
  }
  for (FlightDump* dump : run) {
    for (FlightGroup& group : dump->groups) {
      const SharedProgress& all = shown[group.communicator];
      const auto status = dump->statuses.find(group.local_id);
      const std::optional<int64_t> lag = all.StatusLag();
      group.counts_transfers = all.counts_transfers;
      if (group.counts_transfers) {
        group.last_entered = group.last_finished = group.last_finished_by_all = kNotInDump;
      } else if (dump->is_whole) {
        group.last_entered = std::max<int64_t>(group.last_entered, 0);
        group.last_finished = std::max<int64_t>(group.last_finished, 0);
      } else if (status != dump->statuses.end() && lag) {
        if (group.last_entered == kNotInDump) group.last_entered = status->second.enqueued + *lag;
        if (group.last_finished == kNotInDump && !dump->has_failure) {
          group.last_finished = std::min(status->second.completed + *lag, group.last_entered);
        }
      }
    }
  }
}

// A kRetired collective failed if a member never entered it, and a dump was written at its timeout.
void FindTimedOutCollectives(FlightRun run) {
  absl::flat_hash_map<uint64_t, int64_t> entered_by_all;
  for (const FlightDump* dump : run) {
    for (const FlightGroup& group : dump->groups) {
      if (group.last_entered == kNotInDump) continue;
      int64_t& least = entered_by_all.try_emplace(group.communicator, INT64_MAX).first->second;
      least = std::min(least, group.last_entered);
    }
  }
  absl::flat_hash_map<uint64_t, int64_t> deadlines;
  for (const FlightDump* dump : run) {
    for (const FlightGroup& group : dump->groups) {
      // A file's time is a few milliseconds coarse.
      const int64_t since_ns = dump->file_ns - group.retired_deadline_ns + 100'000'000;
      if (group.retired_deadline_ns > 0 && since_ns >= 0 && since_ns <= kDumpAfterTimeoutNs &&
          group.last_finished > entered_by_all[group.communicator]) {
        deadlines[group.communicator] = group.retired_deadline_ns;
      }
    }
  }
  for (FlightDump* dump : run) {
    for (FlightGroup& group : dump->groups) {
      const auto deadline = deadlines.find(group.communicator);
      const int64_t entered = entered_by_all[group.communicator];
      if (deadline == deadlines.end() || group.last_finished <= entered) continue;
      group.first_failed = entered + 1;
      group.last_finished = entered;
      group.last_finished_by_all = std::min(group.last_finished_by_all, entered);
      dump->has_failure = true;
      dump->deadline_ns = std::min(dump->deadline_ns, deadline->second);
    }
  }
}

// Neither half of a transfer is taken to end before the other is issued. Whole rings can be
// counted. Otherwise the peer's last is the other half if it came after the transfer before was
// over.
bool HasOtherHalf(const FlightChannel& own, const FlightGroup& peer, bool are_whole,
                  std::pair<int32_t, FlightEntry::Kind> key) {
  // A receive from any source may have taken the send.
  if (peer.has_unnamed_peer && key.second == FlightEntry::Kind::kReceive) return true;
  const auto other = peer.channels.find(key);
  if (other == peer.channels.end()) return false;
  return are_whole ? other->second.count >= own.count
                   : other->second.last_ns > own.previous_over_ns;
}

void FindOpenTransfers(FlightRun run) {
  using Kind = FlightEntry::Kind;
  absl::flat_hash_map<std::pair<uint64_t, int32_t>, std::pair<const FlightGroup*, bool>> members;
  for (const FlightDump* dump : run) {
    for (const FlightGroup& group : dump->groups) {
      members[{group.communicator, group.own_index}] = {&group, dump->is_whole};
    }
  }
  for (FlightDump* dump : run) {
    for (FlightGroup& group : dump->groups) {
      for (auto& [key, channel] : group.channels) {
        if (!channel.may_be_open) continue;
        const auto peer = members.find({group.communicator, key.first});
        const Kind opposite = key.second == Kind::kSend ? Kind::kReceive : Kind::kSend;
        // Where nothing tells, the rank may be waiting, and so is not to be called absent.
        channel.is_open =
            key.first == kNotInDump || peer == members.end() ||
            !HasOtherHalf(channel, *peer->second.first, dump->is_whole && peer->second.second,
                          {group.own_index, opposite});
        if (!channel.is_open) continue;
        dump->deadline_ns = std::min(dump->deadline_ns, channel.last_ns + channel.timeout_ns);
      }
    }
  }
}

}  // namespace

int32_t CompleteFlightGroups(FlightRun run) {
  FindRanksThatNeverBegan(run);
  const int32_t world_size = ShareMembers(run);
  MatchStatuses(run);
  TakeProgressFromStatuses(run);
  FindTimedOutCollectives(run);
  FindOpenTransfers(run);
  return world_size;
}

}  // namespace planetrace
