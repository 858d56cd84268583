#include "proto/analysis/collective_finder.h"

#include "absl/strings/match.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::analysis {
namespace {

constexpr size_t kCollectiveSourceCount = static_cast<size_t>(CollectiveSource::kName) + 1;
constexpr size_t kMaxGroupsOfProcess = 4096;

constexpr absl::string_view kPeerStat = "peer";
// The stats of the event by which a quiet group says how far it has come.
constexpr absl::string_view kLastEnteredStat = "last_entered";
constexpr absl::string_view kLastFinishedStat = "last_finished";

// Collective::kUnknown unless it is a number that can be a rank or a group's size.
int32_t SmallCountOf(const StatValue& value) {
  const int64_t number = value.is_text() ? Collective::kUnknown : value.AsInt();
  return number < 0 || number > INT32_MAX ? Collective::kUnknown : static_cast<int32_t>(number);
}

// These are read the slow way, since few of a process's events are collectives.
void ReadGroupAndPayload(Names& names, const DecodedEvent& event, Collective& collective) {
  event.ForEachStat([&](const NamedStat& named) {
    if (!named.value.is_text()) {
      if (named.key == stat::kCollectiveBytes) collective.bytes = named.value.AsInt();
      if (named.key == kPeerStat) collective.peer = SmallCountOf(named.value);
    } else if (named.key == stat::kCollectiveType) {
      collective.type = names.Intern(named.value.text);
    } else if (named.key == stat::kGroupName) {
      collective.group = names.Intern(named.value.text);
    } else if (named.key == stat::kGroupRanks) {
      collective.members = names.Intern(named.value.text);
    }
  });
}

// NCCL runs an all-to-all as sends and receives, and NCCL 2.13 and RCCL run every collective in one
// kernel. The scopes around the launch then say what it is.
NameId NameOfCollective(EventDecoder& decoder, const DecodedEvent& event, bool is_kernel) {
  Names& names = decoder.names();
  NameId name = decoder.TextOf(event, kCollectiveField);
  if (name == kNoName) name = names.LabelOf(event.name);
  const NameTraits& own = names.TraitsOf(name);
  if (!is_kernel || !(own.is_point_to_point || own.is_generic_kernel)) return name;
  event.ForEachStat([&](const NamedStat& named) {
    const bool is_scope = absl::StartsWith(named.key, stat::kLevelPrefix) ||
                          named.key == "hlo_op" || named.key == stat::kHloInstruction;
    if (!is_scope || !named.value.is_text()) return;
    const NameId collective = names.TraitsOf(names.Intern(named.value.text)).collective;
    if (collective != kNoName) name = collective;
  });
  return name;
}

// The other events that are cut did end: only their start, or the record of their end, is missing.
bool NeverEnded(EventDecoder& decoder, const DecodedEvent& event) {
  const std::string& cut = decoder.names()[decoder.TextOf(event, kCutField)];
  return event.Has(kCutField) && cut != "start" && cut != "lost end";
}

// Whether `a` is open until later than `b`, or else has been open for longer.
bool IsOpenLonger(const Collective& a, const Collective& b) {
  return std::pair(a.end_ps, a.ps()) > std::pair(b.end_ps, b.ps());
}

}  // namespace

Collective ReadCollective(EventDecoder& decoder, const DecodedEvent& event, int32_t device) {
  Collective collective{{event.start_ps, event.end_ps}};
  collective.device = device;
  collective.name = NameOfCollective(decoder, event, device != Collective::kOnHost);
  if (event.Has(kCommunicatorField)) {
    const NameId text = decoder.TextOf(event, kCommunicatorField);
    collective.communicator = text == kNoName ? event.Bits(kCommunicatorField) : text;
  }
  if (event.Has(kCollectiveSequenceField)) {
    collective.sequence = static_cast<int64_t>(event.Bits(kCollectiveSequenceField));
  }
  if (event.Has(kCommunicatorField) || event.Has(kCollectiveField)) {
    ReadGroupAndPayload(decoder.names(), event, collective);
  }
  return collective;
}

CollectiveFinder::CollectiveFinder(size_t max_kept)
    : max_kept_(max_kept),
      sources_(kCollectiveSourceCount, Source{Earliest<Collective, Before>(max_kept)}),
      gloo_ranges_{Earliest<Collective, Before>(max_kept)} {}

void CollectiveFinder::AddToGroup(const DecodedEvent& event, const Collective& collective) {
  const uint64_t communicator = collective.communicator;
  const bool has_room = groups_.size() < kMaxGroupsOfProcess || groups_.contains(communicator);
  if (communicator == 0 || !has_room) return;
  Group& group = groups_.try_emplace(communicator, Group{communicator}).first->second;
  if (collective.group != kNoName) group.name = collective.group;
  if (collective.members != kNoName) group.members = collective.members;
  event.ForEachStat([&](const NamedStat& named) {
    if (named.value.is_text()) return;
    if (named.key == stat::kCommunicatorSize) group.size = SmallCountOf(named.value);
    if (named.key == stat::kCommunicatorRank) group.own_rank = SmallCountOf(named.value);
    if (named.key == kLastEnteredStat) {
      group.last_entered = std::max(group.last_entered, named.value.AsInt());
    } else if (named.key == kLastFinishedStat) {
      group.last_finished = std::max(group.last_finished, named.value.AsInt());
    }
  });
}

void CollectiveFinder::AdvanceGroup(const Collective& collective, bool has_ended) {
  const auto found = groups_.find(collective.communicator);
  if (found == groups_.end()) return;
  Group& group = found->second;
  group.last_entered = std::max(group.last_entered, collective.sequence);
  if (has_ended) group.last_finished = std::max(group.last_finished, collective.sequence);
}

void CollectiveFinder::AddOpenTransfer(const Collective& transfer, const Names& names) {
  // All that began before the window start with it. Of those a receive is the likelier to block.
  const auto order = [&](const Collective& item) {
    return std::tuple(item.ps() > 0, item.start_ps, names[item.name] == "recv", item.communicator,
                      item.peer, item.sequence);
  };
  if (order(transfer) > order(newest_open_transfer_)) newest_open_transfer_ = transfer;
}

void CollectiveFinder::Add(CollectiveSource source, EventDecoder& decoder,
                           const DecodedEvent& event, int32_t device) {
  const Collective collective = ReadCollective(decoder, event, device);
  AddToGroup(event, collective);
  // A group's report of its progress is no collective.
  if (source == CollectiveSource::kIssued && !event.Has(kCollectiveField)) return;
  Names& names = decoder.names();
  const bool is_gloo_range =
      source == CollectiveSource::kBackend && absl::StartsWith(names[event.name], "gloo:");
  Source& seen = is_gloo_range ? gloo_ranges_ : SourceOf(source);
  seen.has_any = true;
  if (source == CollectiveSource::kIssued) {
    const bool has_ended = !NeverEnded(decoder, event) && event.end_ps <= decoder.selected().end_ps;
    if (has_ended) last_issued_end_ps_ = std::max(last_issued_end_ps_, event.end_ps);
    if (!names.TraitsOf(collective.name).is_point_to_point) {
      AdvanceGroup(collective, has_ended);
    } else if (NeverEnded(decoder, event)) {
      return AddOpenTransfer(collective, names);
    }
  }
  if (!event.Has(kCutField) && event.selected_ps == event.ps()) return seen.whole.Add(collective);
  if (!NeverEnded(decoder, event) || IsOpenLonger(seen.unfinished, collective)) return;
  if (IsOpenLonger(collective, seen.unfinished) || Before()(collective, seen.unfinished)) {
    seen.unfinished = collective;
    seen.unfinished_members =
        event.Has(kCommunicatorSizeField) ? event.Int(kCommunicatorSizeField) : 0;
  }
}

std::vector<Collective> CollectiveFinder::Take(Source& seen, CollectiveSummary& summary) const {
  std::vector<Collective> whole = seen.whole.Take();
  // Who is absent from an open collective is judged by what each rank finished before it. A list
  // that stops short of it would make a rank that is only busy look absent.
  const bool is_past_list = seen.unfinished.ps() > 0 && whole.size() == max_kept_ &&
                            (whole.empty() || whole.back().start_ps < seen.unfinished.start_ps);
  if (seen.whole.overflowed() || is_past_list) summary.has_more_collectives = true;
  if (!is_past_list && IsOpenLonger(seen.unfinished, summary.unfinished)) {
    summary.unfinished = seen.unfinished;
    summary.unfinished_members = seen.unfinished_members;
  }
  return whole;
}

CollectiveSummary CollectiveFinder::Finish() {
  CollectiveSummary summary;
  Source& issued = SourceOf(CollectiveSource::kIssued);
  const Collective& transfer = newest_open_transfer_;
  const bool has_gone_quiet = last_issued_end_ps_ < transfer.start_ps + transfer.ps() / 2;
  if (transfer.ps() > 0 && has_gone_quiet && IsOpenLonger(transfer, issued.unfinished)) {
    issued.unfinished = transfer;
    issued.unfinished_members = 0;
  }

  std::vector<Collective> all = Take(SourceOf(CollectiveSource::kKernel), summary);
  std::vector<Collective> in_plugin = Take(SourceOf(CollectiveSource::kPlugin), summary);
  const std::vector<Collective> in_gloo = Take(issued.has_any ? issued : gloo_ranges_, summary);
  const std::vector<Collective> in_backend = Take(SourceOf(CollectiveSource::kBackend), summary);
  // A scope around an issued collective may be named like it.
  std::vector<Collective> by_name;
  if (!issued.has_any) by_name = Take(SourceOf(CollectiveSource::kName), summary);
  if (all.empty()) all = std::move(in_plugin);
  all.insert(all.end(), in_gloo.begin(), in_gloo.end());
  all.insert(all.end(), in_backend.begin(), in_backend.end());
  if (all.empty()) all = std::move(by_name);
  std::stable_sort(all.begin(), all.end(), [](const Collective& a, const Collective& b) {
    return a.start_ps < b.start_ps;
  });
  all.shrink_to_fit();
  summary.collectives = std::move(all);
  for (const auto& [communicator, group] : groups_) summary.groups.push_back(group);
  return summary;
}

}  // namespace planetrace::analysis
