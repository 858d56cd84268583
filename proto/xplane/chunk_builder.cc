#include "proto/xplane/chunk_builder.h"

#include <algorithm>

#include "proto/base/text.h"

namespace planetrace {

ChunkBuilder::ChunkBuilder(absl::string_view plane_name, int64_t plane_id) {
  chunk_.plane_id = plane_id;
  chunk_.plane_name = ValidUtf8(plane_name);
  ShapeOf({});
}

uint32_t ChunkBuilder::StringOf(absl::string_view text) {
  return strings_.Intern(text, [&] { return AddString(ValidUtf8(text)); });
}

uint32_t ChunkBuilder::TypeOf(absl::string_view name) {
  return types_.Intern(name, [&] { return AddType({.name = ValidUtf8(name)}); });
}

uint32_t ChunkBuilder::RunOf(const LineInfo& line) {
  const auto [entry, is_new] = runs_.try_emplace({line.id, line.kind}, chunk_.runs.size());
  if (is_new) {
    chunk_.runs.push_back({line});
    chunk_.runs.back().line.name = ValidUtf8(line.name);
    table_bytes_ += sizeof(Run) + line.name.size();
  }
  return entry->second;
}

Stat ChunkBuilder::StatOf(const NamedStat& stat) {
  const StatValue& value = stat.value;
  Stat result{StringOf(stat.key), value.kind, value.bits};
  if (value.is_text()) result.bits = StringOf(value.text);
  if (value.kind == StatKind::kBytes) result.bits = AddString(std::string(value.text));
  return result;
}

uint32_t ChunkBuilder::AddString(std::string bytes) {
  table_bytes_ += sizeof(decltype(bytes)) + bytes.size();
  chunk_.strings.push_back(std::move(bytes));
  return static_cast<uint32_t>(chunk_.strings.size() - 1);
}

uint32_t ChunkBuilder::AddType(EventType type) {
  table_bytes_ += sizeof type + type.name.size() + type.display_name.size() + type.metadata.size();
  chunk_.types.push_back(std::move(type));
  last_shape_of_type_.push_back(0);
  return static_cast<uint32_t>(chunk_.types.size() - 1);
}

uint32_t ChunkBuilder::ShapeOf(std::span<const Stat> stats) {
  std::string key;
  for (const Stat& stat : stats) {
    key.append(reinterpret_cast<const char*>(&stat.key), sizeof stat.key);
    key.push_back(static_cast<char>(stat.kind));
  }
  return shapes_.Intern(key, [&] {
    Shape& shape = chunk_.shapes.emplace_back();
    for (const Stat& stat : stats) shape.push_back({stat.key, stat.kind});
    table_bytes_ += sizeof(decltype(shape)) + 2 * key.size();
    return static_cast<uint32_t>(chunk_.shapes.size() - 1);
  });
}

Row ChunkBuilder::MakeRow(uint32_t type, std::span<const Stat> stats) {
  uint32_t& shape = last_shape_of_type_[type];
  const Shape& slots = chunk_.shapes[shape];
  const auto fits = [](const Stat& stat, const StatSlot& slot) {
    return stat.key == slot.key && stat.kind == slot.kind;
  };
  if (!std::equal(stats.begin(), stats.end(), slots.begin(), slots.end(), fits)) {
    shape = ShapeOf(stats);
  }
  const auto values_at = static_cast<uint32_t>(chunk_.values.size());
  for (const Stat& stat : stats) chunk_.values.push_back(stat.bits);
  return {.type = type, .shape = shape, .values_at = values_at};
}

Row ChunkBuilder::MakeRow(absl::string_view name, std::span<const NamedStat> stats) {
  const uint32_t type = TypeOf(name);
  const uint32_t shape = last_shape_of_type_[type];
  scratch_stats_.resize(stats.size());
  for (size_t i = 0; i < stats.size(); ++i) {
    // Events of one name tend to repeat their keys, and a comparison is cheaper than a hash.
    const Shape& slots = chunk_.shapes[shape];
    const StatValue& value = stats[i].value;
    if (i < slots.size() && value.kind != StatKind::kBytes &&
        chunk_.strings[slots[i].key] == stats[i].key) {
      scratch_stats_[i] = {slots[i].key, value.kind,
                           value.is_text() ? StringOf(value.text) : value.bits};
    } else {
      scratch_stats_[i] = StatOf(stats[i]);
    }
  }
  return MakeRow(type, scratch_stats_);
}

uint32_t ChunkBuilder::Add(uint32_t run, int64_t start_ps, int64_t duration_ps,
                           absl::string_view name, const std::vector<NamedStat>& stats) {
  Row row = MakeRow(name, stats);
  row.start_ps = start_ps;
  row.duration_ps = duration_ps;
  return Append(run, row);
}

Chunk ChunkBuilder::Finish() {
  const auto starts_before = [](const Row& a, const Row& b) { return StartsBefore(a, b); };
  for (Run& run : chunk_.runs) {
    if (!std::is_sorted(run.rows.begin(), run.rows.end(), starts_before)) {
      std::stable_sort(run.rows.begin(), run.rows.end(), starts_before);
    }
  }
  Chunk finished = std::move(chunk_);
  *this = ChunkBuilder(finished.plane_name, finished.plane_id);
  return finished;
}

}  // namespace planetrace
