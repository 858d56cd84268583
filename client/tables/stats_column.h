// The stats of each event, as a map from text to text.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "client/tables/table.h"
#include "proto/xplane/chunk.h"

namespace planetrace::tables {

// Its buffers are where each map begins, then the keys, then the values. The stats that an imported
// plane keeps with an event's type are among them. SQL allows a key only once in a map, so of those
// that repeat the last keeps its name, and the ones before it become "KEY#2" and so on.
class StatsColumn : public Column {
  struct Plan;

 public:
  // A number under the key `apart` is left out, since it has a column of its own.
  StatsColumn(Table& table, const char* name, absl::string_view apart)
      : Column(table, name, "map", "string", Nulls::kNone), apart_(apart) {}

  // The rows that follow are of that chunk, which must last until they have been added.
  void BeginChunk(const Chunk& chunk);

  // It is good until the row has been added.
  struct Found {
    Plan* plan = nullptr;
    const uint64_t* bits = nullptr;  // The row's values.
    std::optional<StatValue> apart;
    std::optional<int64_t> step_number;
    bool is_copy = false;
    bool is_aggregate = false;  // The event stands for many others, and has no place in time.
  };
  Found Find(const Row& row);
  void Add(const Found& found, bool skips_step_number = false);

 private:
  struct Entry {
    TextCode key;
    StatKind kind = StatKind::kNone;
    std::optional<uint32_t> position;  // In the row's shape. Empty for a stat of its type.
    // The last value, which the next row is likely to repeat.
    uint64_t bits = 0;
    TextCode value;
  };
  // What is the same for all rows of one shape and type.
  struct Plan {
    std::vector<Entry> entries;
    std::optional<uint32_t> apart_at;
    std::optional<uint32_t> step_number_at;
    bool is_copy = false;
    bool is_aggregate = false;
  };

  Plan& PlanOf(const Row& row);
  Plan& PlanOfType(const Row& row);
  Plan MakePlan(const Row& row);
  TextCode CodeOf(StatKind kind, uint64_t bits);
  void ListBuffers(Buffers& buffers) override;
  void Clear() override;

  absl::string_view apart_;
  std::vector<int32_t> offsets_ = {0};
  TextArray keys_;
  TextArray values_;

  // These hold TextCodes, so they last for one chunk or one batch, whichever ends first.
  const Chunk* chunk_ = nullptr;
  std::vector<TextCode> codes_of_strings_;
  std::vector<std::optional<Plan>> plans_of_shapes_;  // For types that have no stats.
  absl::flat_hash_map<std::pair<uint32_t, uint32_t>, Plan> plans_of_types_;  // And shapes.
};

[[gnu::always_inline]] inline StatsColumn::Plan& StatsColumn::PlanOf(const Row& row) {
  const EventType& type = chunk_->types[row.type];
  if (!type.stats.empty() || !type.display_name.empty()) return PlanOfType(row);
  if (plans_of_shapes_.empty()) plans_of_shapes_.resize(chunk_->shapes.size());
  std::optional<Plan>& plan = plans_of_shapes_[row.shape];
  if (!plan) plan = MakePlan(row);
  return *plan;
}

[[gnu::always_inline]] inline StatsColumn::Found StatsColumn::Find(const Row& row) {
  Plan& plan = PlanOf(row);
  const uint64_t* const bits = chunk_->values.data() + row.values_at;
  const auto value_at = [&](uint32_t position) {
    return StatValue{chunk_->shapes[row.shape][position].kind, bits[position]};
  };
  Found found{
      .plan = &plan, .bits = bits, .is_copy = plan.is_copy, .is_aggregate = plan.is_aggregate};
  if (plan.apart_at) found.apart = value_at(*plan.apart_at);
  if (plan.step_number_at) found.step_number = value_at(*plan.step_number_at).AsInt();
  return found;
}

}  // namespace planetrace::tables
