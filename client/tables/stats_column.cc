#include "client/tables/stats_column.h"

#include <charconv>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::tables {
namespace {

constexpr absl::string_view kOccurrencesKey = "num_occurrences";
constexpr absl::string_view kDisplayNameKey = "display_name";

}  // namespace

void StatsColumn::BeginChunk(const Chunk& chunk) {
  chunk_ = &chunk;
  codes_of_strings_.clear();
  plans_of_shapes_.clear();
  plans_of_types_.clear();
}

StatsColumn::Plan& StatsColumn::PlanOfType(const Row& row) {
  const auto [entry, is_new] = plans_of_types_.try_emplace({row.type, row.shape});
  if (is_new) entry->second = MakePlan(row);
  return entry->second;
}

void StatsColumn::Add(const Found& found, bool skips_step_number) {
  Plan& plan = *found.plan;
  const uint64_t* const bits = found.bits;
  size_t bytes = 0;
  for (Entry& entry : plan.entries) {
    if (entry.position) {
      if (skips_step_number && entry.position == plan.step_number_at) continue;
      if (entry.bits != bits[*entry.position] || !entry.value.is_known()) {
        entry.bits = bits[*entry.position];
        entry.value = CodeOf(entry.kind, entry.bits);
      }
    }
    keys_.Add(entry.key);
    values_.Add(entry.value);
    bytes += entry.key.size + entry.value.size + 2 * sizeof(int32_t);
  }
  CountText(bytes);
  offsets_.push_back(static_cast<int32_t>(keys_.size()));
}

StatsColumn::Plan StatsColumn::MakePlan(const Row& row) {
  Plan plan;
  absl::flat_hash_set<int32_t> taken;
  absl::flat_hash_map<int32_t, int> repeats;
  const auto unique_key = [&](absl::string_view key) {
    const TextCode plain = keys_.CodeOf(key);
    TextCode code = plain;
    while (!taken.insert(code.index).second) {
      code = keys_.CodeOf(absl::StrCat(key, "#", ++repeats[plain.index] + 1));
    }
    return code;
  };

  // The entries are made from the last to the first, since the last of a key counts.
  const Shape& shape = chunk_->shapes[row.shape];
  for (auto at = static_cast<uint32_t>(shape.size()); at-- > 0;) {
    const StatKind kind = shape[at].kind;
    const bool is_count = kind == StatKind::kOccurrences;
    const absl::string_view key = is_count ? kOccurrencesKey : chunk_->strings[shape[at].key];
    const bool is_number = kind != StatKind::kNone && !IndexesStrings(kind);
    plan.is_aggregate |= is_count;
    plan.is_copy |= key == stat::kMemcpyDetails || key == stat::kMemsetDetails;
    if (key == stat::kStepNumber && is_number && !plan.step_number_at) plan.step_number_at = at;
    if (key == apart_ && is_number && !plan.apart_at) {
      plan.apart_at = at;
    } else {
      plan.entries.push_back({.key = unique_key(key), .kind = kind, .position = at});
    }
  }
  const EventType& type = chunk_->types[row.type];
  for (const Stat& own : type.stats) {
    plan.entries.push_back(
        {.key = unique_key(chunk_->strings[own.key]), .value = CodeOf(own.kind, own.bits)});
  }
  if (!type.display_name.empty() && type.display_name != type.name) {
    plan.entries.push_back(
        {.key = unique_key(kDisplayNameKey), .value = values_.CodeOf(type.display_name)});
  }
  std::reverse(plan.entries.begin(), plan.entries.end());
  return plan;
}

TextCode StatsColumn::CodeOf(StatKind kind, uint64_t bits) {
  if (kind == StatKind::kBytes) return values_.CodeOf(absl::Base64Escape(chunk_->strings[bits]));
  if (IndexesStrings(kind)) {
    if (codes_of_strings_.empty()) codes_of_strings_.resize(chunk_->strings.size());
    TextCode& code = codes_of_strings_[bits];
    if (!code.is_known()) code = values_.CodeOf(chunk_->strings[bits]);
    return code;
  }
  if (kind == StatKind::kNone) return values_.CodeOf("");
  if (kind == StatKind::kDouble) {
    char digits[32];  // The fewest that give the same number back.
    const char* end = std::to_chars(digits, std::end(digits), std::bit_cast<double>(bits)).ptr;
    return values_.CodeOf({digits, static_cast<size_t>(end - digits)});
  }
  const auto number = static_cast<int64_t>(bits);
  if (kind == StatKind::kInt64 || number >= 0) return values_.CodeOf(number);
  return values_.CodeOf(absl::StrCat(bits));
}

void StatsColumn::ListBuffers(Buffers& buffers) {
  buffers.push_back(BufferOf(offsets_));
  keys_.ListBuffers(buffers);
  values_.ListBuffers(buffers);
}

void StatsColumn::Clear() {
  offsets_.resize(1);
  keys_.Clear();
  values_.Clear();
  codes_of_strings_.clear();
  plans_of_shapes_.clear();
  plans_of_types_.clear();
}

}  // namespace planetrace::tables
