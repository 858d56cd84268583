#include "proto/analysis/collective_finder.h"

#include "absl/strings/match.h"
#include "proto/xplane/cuts.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::analysis {
namespace {

constexpr size_t kCollectiveSourceCount = static_cast<size_t>(CollectiveSource::kName) + 1;
constexpr size_t kMaxGroupsOfProcess = 4096;
constexpr size_t kMaxSeriesOfSource = 16384;

constexpr absl::string_view kPeerStat = "peer";
constexpr absl::string_view kOpenBeforeStat = "open_before_ns";
constexpr absl::string_view kCallSiteStat = "call_site";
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
  return event.Has(kCutField) && cut != kCutAtStart && cut != kCutByLoss;
}

OpenCollective ReadOpen(Names& names, const DecodedEvent& event, const Collective& collective) {
  constexpr int64_t kLongestNs = int64_t{7} * 24 * 3600 * 1'000'000'000;
  OpenCollective open{collective, collective.start_ps};
  event.ForEachStat([&](const NamedStat& named) {
    if (named.value.is_text()) {
      if (named.key == kCallSiteStat) open.call_site = names.Intern(named.value.text);
    } else if (named.key == kOpenBeforeStat) {
      const int64_t before_ns = std::clamp<int64_t>(named.value.AsInt(), 0, kLongestNs);
      open.entered_ps = collective.start_ps - before_ns * 1000;
    }
  });
  return open;
}

}  // namespace

Collective ReadCollective(EventDecoder& decoder, const DecodedEvent& event, int32_t device) {
  Collective collective{{event.start_ps, event.end_ps}};
  collective.device = device;
  collective.name = NameOfCollective(decoder, event, device != Collective::kOnHost);
  if (event.Has(kCommunicatorField)) {
    const NameId text = decoder.TextOf(event, kCommunicatorField);
    collective.communicator = text == kNoName ? event.Bits(kCommunicatorField)
                                              : std::hash<std::string>()(decoder.names()[text]);
  }
  if (event.Has(kCollectiveSequenceField)) {
    collective.sequence = static_cast<int64_t>(event.Bits(kCollectiveSequenceField));
  }
  if (event.Has(kCommunicatorField) || event.Has(kCollectiveField)) {
    ReadGroupAndPayload(decoder.names(), event, collective);
  }
  return collective;
}

CollectiveFinder::CollectiveFinder(size_t max_kept, bool keeps_latest)
    : sources_(kCollectiveSourceCount,
               Source{Earliest<Collective, Before>(max_kept, keeps_latest)}),
      gloo_ranges_{Earliest<Collective, Before>(max_kept, keeps_latest)} {}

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

void CollectiveFinder::AddToSeries(const Collective& collective, bool is_only_queued,
                                   Source& seen) {
  const std::tuple key(collective.communicator, collective.name, collective.peer);
  if (seen.series.size() >= kMaxSeriesOfSource && !seen.series.contains(key)) return;
  CollectiveSeries& series =
      seen.series.try_emplace(key, CollectiveSeries{collective, 0, is_only_queued}).first->second;
  if (Before()(series.last, collective)) series.last = collective;
  if (collective.sequence != 0 && collective.sequence != 1) {
    series.longest_ps = std::max(series.longest_ps, collective.ps());
  }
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
  const bool is_open = NeverEnded(decoder, event);
  if (source == CollectiveSource::kIssued && !names.TraitsOf(collective.name).is_point_to_point) {
    AdvanceGroup(collective, !is_open && event.end_ps <= decoder.selected().end_ps);
  }
  if (is_open) return seen.open.Add(ReadOpen(names, event, collective));
  AddToSeries(collective, source == CollectiveSource::kPlugin, seen);
  if (!event.Has(kCutField) && event.selected_ps == event.ps()) seen.whole.Add(collective);
}

std::vector<Collective> CollectiveFinder::Take(Source& seen, CollectiveSummary& summary) {
  std::vector<Collective> whole = seen.whole.Take();
  if (seen.whole.overflowed()) summary.has_more_collectives = true;
  const std::vector<OpenCollective> open = seen.open.Take();
  summary.open.insert(summary.open.end(), open.begin(), open.end());
  for (const auto& [key, series] : seen.series) summary.series.push_back(series);
  return whole;
}

CollectiveSummary CollectiveFinder::Finish() {
  CollectiveSummary summary;
  Source& issued = SourceOf(CollectiveSource::kIssued);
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
  std::stable_sort(summary.open.begin(), summary.open.end(), EnteredBefore());
  all.shrink_to_fit();
  summary.collectives = std::move(all);
  for (const auto& [communicator, group] : groups_) summary.groups.push_back(group);
  return summary;
}

}  // namespace planetrace::analysis
