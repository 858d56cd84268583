#include "client/import/flight/flight_summary.h"

#include <algorithm>
#include <functional>

#include "absl/strings/match.h"
#include "client/import/input_file.h"
#include "client/import/torch_names.h"
#include "client/session/manifest.h"
#include "proto/xplane/time_base.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

using EntryKind = FlightEntry::Kind;
using EntryState = FlightEntry::State;

// A timeline holds 25 days, and must have room for the wait that follows.
constexpr int64_t kMaxRingSpanNs = 20 * kDayNs;

// PyTorch adds the rank to a prefix. Scripts that dump by themselves may put it elsewhere.
int32_t RankInFlightPath(const std::filesystem::path& path) {
  static const LazyRE2 kNamed = {R"((?i)rank[ _:=-]?(\d{1,6})(?:\D|$))"};
  static const LazyRE2 kLast = {R"((?:^|\D)(\d{1,6})$)"};
  const std::string stem = ProfileStem(path);
  int32_t rank = kNoRank;
  const bool is_found = RE2::PartialMatch(stem, *kNamed, &rank) ||
                        RE2::PartialMatch(stem, *kLast, &rank) ||
                        RE2::PartialMatch(FolderName(path.parent_path() / "."), *kNamed, &rank);
  return is_found && rank < kMaxTorchRanks ? rank : kNoRank;
}

// A process is in all of the groups that it lists, and a transfer gives its place in one.
int32_t RankOfFlightDump(const FlightDump& dump) {
  std::vector<int> candidates;
  bool has_lists = false;
  for (const FlightGroup& group : dump.groups) {
    if (group.members == nullptr) continue;
    std::vector<int> ranks = group.members->ranks;
    if (group.own_index >= 0 && group.own_index < std::ssize(ranks)) return ranks[group.own_index];
    if (!std::is_sorted(ranks.begin(), ranks.end())) std::sort(ranks.begin(), ranks.end());
    if (!std::exchange(has_lists, true)) candidates = ranks;
    std::erase_if(candidates,
                  [&](int rank) { return !std::binary_search(ranks.begin(), ranks.end(), rank); });
  }
  const int32_t named = RankInFlightPath(dump.path);
  if (candidates.empty() || IndexInGroup(candidates, named) >= 0) return named;
  return candidates.size() == 1 ? candidates[0] : kNoRank;
}

void DropEntriesOutOfTime(FlightDump& dump) {
  std::vector<int64_t> times;
  times.reserve(dump.entries.size());
  for (const FlightEntry& entry : dump.entries) times.push_back(entry.created_ns);
  const auto middle = times.begin() + std::ssize(times) / 2;
  std::nth_element(times.begin(), middle, times.end());
  const auto is_far = [&](int64_t ns) { return std::abs(ns - *middle) > kMaxRingSpanNs / 2; };
  dump.broken_entries += std::erase_if(
      dump.entries, [&](const FlightEntry& entry) { return is_far(entry.created_ns); });
  if (!is_far(dump.stop_ns)) return;
  dump.stop_ns = 0;
  dump.was_written_at_stop = false;
}

// NCCL runs a batch, such as that of batch_isend_irecv, as one kernel. Its parts have an entry
// each, which reads as open for ever, and an entry "coalesced" with the same numbers follows with
// the state of all. Transfers stay apart, for their peers. Collectives become the closing entry.
void FoldBatches(FlightDump& dump, bool has_only_open) {
  std::vector<FlightEntry> kept;
  std::vector<std::vector<size_t>> parts(dump.groups.size());  // In `kept`, by group.
  std::vector<bool> is_dropped(dump.entries.size());
  // A dump of only the open entries leaves out the end of a finished batch, but not its parts.
  const auto close_without_end = [&](std::vector<size_t>& batch) {
    if (has_only_open && batch.size() > 1) {
      for (const size_t part : batch) kept[part].state = EntryState::kFinished;
    }
    for (size_t i = 1; i < batch.size(); ++i) is_dropped[batch[i]] = !kept[batch[i]].is_p2p;
    batch.clear();
  };
  for (FlightEntry entry : dump.entries) {
    std::vector<size_t>& batch = parts[entry.group];
    if (!batch.empty() &&
        ((entry.kind != EntryKind::kEndOfBatch && kept[batch[0]].is_p2p != entry.is_p2p) ||
         kept[batch[0]].sequence != entry.sequence ||
         kept[batch[0]].transfer_sequence != entry.transfer_sequence)) {
      close_without_end(batch);
    }
    if (entry.kind != EntryKind::kEndOfBatch) {
      if (entry.sequence != kNotInDump) batch.push_back(kept.size());
      kept.push_back(entry);
      continue;
    }
    entry.kind = EntryKind::kCollective;
    for (const size_t index : batch) {
      FlightEntry& part = kept[index];
      part.state = entry.state;
      is_dropped[index] = !part.is_transfer();
      if (!part.is_transfer() && dump.texts[entry.name] == "coalesced") entry.name = part.name;
    }
    is_dropped[kept.size()] =
        !batch.empty() &&
        std::all_of(batch.begin(), batch.end(), [&](size_t i) { return kept[i].is_transfer(); });
    kept.push_back(entry);
    batch.clear();
  }
  for (std::vector<size_t>& batch : parts) close_without_end(batch);
  dump.entries.clear();
  for (size_t i = 0; i < kept.size(); ++i) {
    if (!is_dropped[i]) dump.entries.push_back(kept[i]);
  }
  dump.batched_entries = kept.size() - dump.entries.size();
}

// What is left of a finished batch of one transfer looks like a transfer that is open.
void CloseLoneBatches(FlightDump& dump) {
  std::vector<bool> has_batches(dump.groups.size());
  for (const FlightEntry& entry : dump.entries) {
    if (entry.is_transfer() && entry.state == EntryState::kFinished)
      has_batches[entry.group] = true;
  }
  for (FlightEntry& entry : dump.entries) {
    const auto status = dump.statuses.find(dump.groups[entry.group].local_id);
    if (entry.is_transfer() && has_batches[entry.group] && status != dump.statuses.end() &&
        entry.transfer_sequence <= status->second.completed) {
      entry.state = EntryState::kFinished;
    }
  }
}

// NCCL's watchdog retires an entry that has not completed only when it gives up on it.
void FindFailures(FlightDump& dump) {
  if (dump.backend != "nccl") return;
  std::vector<bool> went_on(dump.groups.size());
  for (auto entry = dump.entries.rbegin(); entry != dump.entries.rend(); ++entry) {
    if (entry->state == EntryState::kFinished) went_on[entry->group] = true;
    if (entry->state != EntryState::kRetired) continue;
    entry->state = went_on[entry->group] ? EntryState::kFinished : EntryState::kFailed;
    dump.has_failure = dump.has_failure || entry->state == EntryState::kFailed;
  }
}

void FollowCollectives(FlightDump& dump) {
  std::vector<const FlightEntry*> previous(dump.groups.size());
  for (const FlightEntry& entry : dump.entries) {
    FlightGroup& group = dump.groups[entry.group];
    const FlightEntry* before = std::exchange(previous[entry.group], &entry);
    group.last_entered = std::max(group.last_entered, entry.sequence);
    group.has_transfers = group.has_transfers || entry.is_p2p || entry.transfer_sequence > 0;
    if (entry.is_p2p) {
      const bool is_next = before != nullptr && entry.record - before->record <= 2;
      if (is_next && before->is_p2p && before->state == EntryState::kFinished &&
          entry.sequence > before->sequence) {
        group.counts_transfers = true;
      }
    } else if (entry.state == EntryState::kFinished || entry.state == EntryState::kRetired) {
      group.last_finished = std::max(group.last_finished, entry.sequence);
      if (entry.needs_all) group.last_finished_by_all = entry.sequence;
      if (entry.state == EntryState::kRetired) {
        group.retired_deadline_ns = entry.created_ns + entry.timeout_ns;
      }
    }
  }
}

void FollowTransfers(FlightDump& dump) {
  const auto last_collective = std::find_if(dump.entries.rbegin(), dump.entries.rend(),
                                            [](const FlightEntry& entry) { return !entry.is_p2p; });
  const size_t tail = dump.entries.rend() - last_collective;
  std::map<const FlightChannel*, int64_t> over_ns;
  for (size_t i = 0; i < dump.entries.size(); ++i) {
    const FlightEntry& entry = dump.entries[i];
    FlightGroup& group = dump.groups[entry.group];
    if (!entry.is_transfer()) continue;
    group.has_unnamed_peer = group.has_unnamed_peer || entry.peer == kNotInDump;
    FlightChannel& channel = group.channels[{entry.peer, entry.kind}];
    const int64_t next_ns = dump.entries[std::min(i + 1, dump.entries.size() - 1)].created_ns;
    channel = {.count = channel.count + 1,
               .last_ns = entry.created_ns,
               .previous_over_ns = std::exchange(over_ns[&channel], next_ns),
               .timeout_ns = entry.timeout_ns,
               .may_be_open = i >= tail && entry.state == EntryState::kRetired};
  }
}

void MeasureTimes(FlightDump& dump) {
  // One long pause may be the job's start, and a second its first compilation.
  constexpr size_t kUsualPauses = 3;
  std::vector<int64_t> pauses(kUsualPauses);
  dump.start_ns = INT64_MAX;
  int64_t last_ns = dump.entries[0].created_ns;
  for (const FlightEntry& entry : dump.entries) {
    dump.start_ns = std::min(dump.start_ns, entry.created_ns);
    dump.stop_ns = std::max(dump.stop_ns, entry.created_ns);
    pauses.push_back(entry.created_ns - std::exchange(last_ns, entry.created_ns));
  }
  const auto usual = pauses.begin() + (kUsualPauses - 1);
  std::nth_element(pauses.begin(), usual, pauses.end(), std::greater<>());
  dump.usual_pause_ns = *usual;
  for (const FlightEntry& entry : dump.entries) {
    if (entry.state != EntryState::kOpen && entry.state != EntryState::kFailed) continue;
    const int64_t deadline_ns = entry.created_ns + entry.timeout_ns;
    // A receive may be posted long before the job needs it, and nothing times out until then.
    if (entry.state == EntryState::kOpen && entry.is_p2p && deadline_ns < last_ns) continue;
    dump.deadline_ns = std::min(dump.deadline_ns, deadline_ns);
  }
}

}  // namespace

void SummarizeFlightDump(FlightDump& dump) {
  if (dump.rank == kNoRank) dump.rank = RankOfFlightDump(dump);
  if (dump.entries.empty()) {
    dump.shows_nothing = dump.broken_entries == 0 &&
                         std::all_of(dump.statuses.begin(), dump.statuses.end(),
                                     [](const auto& one) { return one.second.enqueued < 0; });
    return;
  }
  DropEntriesOutOfTime(dump);
  const int64_t first = dump.entries.front().record;
  const bool has_no_gap = dump.entries.back().record - first + 1 == std::ssize(dump.entries);
  const bool has_only_open = std::all_of(dump.entries.begin(), dump.entries.end(), [](auto& entry) {
    return entry.state == EntryState::kOpen;
  });
  dump.is_whole = first == 0 && has_no_gap;
  if (!has_only_open) dump.overwritten_entries = std::max<int64_t>(first, 0);
  FoldBatches(dump, has_only_open);
  if (has_only_open) CloseLoneBatches(dump);
  FindFailures(dump);
  FollowCollectives(dump);
  FollowTransfers(dump);
  MeasureTimes(dump);
}

}  // namespace planetrace
