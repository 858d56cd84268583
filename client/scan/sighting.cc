#include "client/scan/sighting.h"

#include "absl/strings/match.h"
#include "proto/analysis/kernel_kinds.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::report {
namespace {

constexpr std::pair<absl::string_view, Field> kFieldKeys[] = {
    {stat::kIsRoot, kRootField},
    {stat::kStepNumber, kStepField},
    {stat::kCut, kCutField},
    {stat::kCorrelationId, kCorrelationField},
    {stat::kSequenceNumber, kSequenceField},
    {stat::kTorchThread, kTorchThreadField},
    {stat::kForwardThread, kForwardThreadField},
    {stat::kCommunicator, kCommunicatorField},
    {stat::kCommunicatorSize, kCommunicatorSizeField},
    {stat::kCollective, kCollectiveField},
    {stat::kCollectiveSequence, kCollectiveSequenceField},
    {stat::kTfOp, kTfOpField},
    {"hlo_op", kHloOpField},
    {"name", kXlaNameField},
    {stat::kMemcpyDetails, kCopyField},
    {stat::kMemsetDetails, kCopyField},
    {stat::kGraphId, kGraphField},
};

}  // namespace

uint64_t SightingReader::NoteType(const Event& event) {
  const NameId name = names_.Intern(event.name());
  if (!absl::StartsWith(event.track->plane->name, "/device:")) return name;
  const auto [entry, is_new] = device_kinds_.try_emplace(name);
  if (is_new || name == kOtherNames) entry->second = NodeKindOf(KindOfDeviceEvent(event.name()));
  return static_cast<uint64_t>(entry->second) << 32 | name;
}

uint64_t SightingReader::NoteShape(const Chunk& chunk, uint32_t shape) {
  FieldSlots slots{};
  uint32_t fields = 0;
  for (uint32_t i = 0; i < chunk.shapes[shape].size(); ++i) {
    const StatSlot& slot = chunk.shapes[shape][i];
    if (slot.kind == StatKind::kOccurrences) fields |= 1U << kAggregateField;
    for (const auto& [key, field] : kFieldKeys) {
      if (key != chunk.strings[slot.key]) continue;
      // A number that is text would be read as an index.
      const bool is_number =
          field == kStepField || field == kCommunicatorSizeField || field == kGraphField;
      if (is_number && IndexesStrings(slot.kind)) continue;
      slots[field] = i;
      fields |= 1U << field;
    }
  }
  const auto [entry, is_new] = layout_numbers_.try_emplace(slots, layouts_.size() + 1);
  if (is_new) layouts_.push_back(slots);
  return entry->second << 32 | fields;
}

NameId SightingReader::TextOf(const Sighting& sighting, Field field) {
  if (!sighting.Has(field)) return kNoName;
  const StatKind kind = sighting.KindOf(field);
  if (kind != StatKind::kString && kind != StatKind::kRef) return kNoName;
  LoadedChunk& source = *sighting.event->source;
  const uint64_t index = sighting.Bits(field);
  uint64_t& memo = source.string_memo[index];
  if (memo == 0) memo = names_.Intern(source.chunk.strings[index]);
  return memo;
}

}  // namespace planetrace::report
