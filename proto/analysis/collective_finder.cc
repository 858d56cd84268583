#include "proto/analysis/collective_finder.h"

#include "absl/strings/match.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::analysis {
namespace {

constexpr size_t kCollectiveSourceCount = static_cast<size_t>(CollectiveSource::kName) + 1;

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
  return collective;
}

CollectiveFinder::CollectiveFinder(size_t max_kept)
    : max_kept_(max_kept),
      sources_(kCollectiveSourceCount, Source{Earliest<Collective, Before>(max_kept)}) {}

void CollectiveFinder::Add(CollectiveSource source, EventDecoder& decoder,
                           const DecodedEvent& event, int32_t device) {
  Source& seen = sources_[static_cast<size_t>(source)];
  const Collective collective = ReadCollective(decoder, event, device);
  if (!event.Has(kCutField) && event.selected_ps == event.ps()) return seen.whole.Add(collective);
  if (!NeverEnded(decoder, event) || IsOpenLonger(seen.unfinished, collective)) return;
  if (IsOpenLonger(collective, seen.unfinished) || Before()(collective, seen.unfinished)) {
    seen.unfinished = collective;
    seen.unfinished_members =
        event.Has(kCommunicatorSizeField) ? event.Int(kCommunicatorSizeField) : 0;
  }
}

std::vector<Collective> CollectiveFinder::Take(CollectiveSource source,
                                               CollectiveSummary& summary) {
  Source& seen = sources_[static_cast<size_t>(source)];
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
  std::vector<Collective> all = Take(CollectiveSource::kKernel, summary);
  std::vector<Collective> in_plugin = Take(CollectiveSource::kPlugin, summary);
  const std::vector<Collective> in_backend = Take(CollectiveSource::kBackend, summary);
  std::vector<Collective> by_name = Take(CollectiveSource::kName, summary);
  if (all.empty()) all = std::move(in_plugin);
  all.insert(all.end(), in_backend.begin(), in_backend.end());
  if (all.empty()) all = std::move(by_name);
  std::stable_sort(all.begin(), all.end(), [](const Collective& a, const Collective& b) {
    return a.start_ps < b.start_ps;
  });
  all.shrink_to_fit();
  summary.collectives = std::move(all);
  return summary;
}

}  // namespace planetrace::analysis
