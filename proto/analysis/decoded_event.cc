#include "proto/analysis/decoded_event.h"

#include "proto/analysis/line_role.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::analysis {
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

uint64_t EventDecoder::MemoOfType(const Chunk& chunk, uint32_t type) {
  const std::string& text = chunk.types[type].name;
  const NameId name = names_.Intern(text);
  if (!IsDevicePlaneName(chunk.plane_name)) return name;
  // Names that did not fit into the table share one id, so their kind cannot be cached under it.
  const DeviceWorkKind kind =
      name == kOtherNames ? KindOfDeviceEvent(text) : names_.DeviceWorkKindOf(name);
  return static_cast<uint64_t>(kind) << 32 | name;
}

uint64_t EventDecoder::MemoOfShape(const Chunk& chunk, uint32_t shape) {
  FieldPositions positions{};
  uint32_t fields = 0;
  for (uint32_t i = 0; i < chunk.shapes[shape].size(); ++i) {
    const StatSlot& slot = chunk.shapes[shape][i];
    if (slot.kind == StatKind::kOccurrences) fields |= 1U << kAggregateField;
    for (const auto& [key, field] : kFieldKeys) {
      if (key != chunk.strings[slot.key]) continue;
      // The bits of a text are an index into the chunk's strings, which must not pass for a number.
      const bool is_number =
          field == kStepField || field == kCommunicatorSizeField || field == kGraphField;
      if (is_number && IndexesStrings(slot.kind)) continue;
      positions[field] = i;
      fields |= 1U << field;
    }
  }
  const auto [entry, is_new] = layout_numbers_.try_emplace(positions, layouts_.size() + 1);
  if (is_new) layouts_.push_back(positions);
  return entry->second << 32 | fields;
}

NameId EventDecoder::TextOf(const DecodedEvent& event, Field field) {
  if (!event.Has(field)) return kNoName;
  const StatKind kind = event.KindOf(field);
  if (kind != StatKind::kString && kind != StatKind::kRef) return kNoName;
  const uint64_t index = event.Bits(field);
  uint64_t& memo = event.memos->string_memo[index];
  if (memo == 0) memo = names_.Intern(event.chunk->strings[index]);
  return memo;
}

}  // namespace planetrace::analysis
