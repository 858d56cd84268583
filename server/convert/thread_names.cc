#include "server/convert/thread_names.h"

#include <bit>

#include "proto/base/text.h"

namespace planetrace {

ThreadNames::Entry& ThreadNames::EntryOf(uint32_t thread_id) {
  // A job that keeps making threads must not make this grow. A stored line keeps its name.
  constexpr size_t kMaxThreads = 1 << 16;
  if (entries_.size() >= kMaxThreads) entries_.clear();
  return entries_[thread_id];
}

void ThreadNames::Set(uint32_t thread_id, absl::string_view name, bool is_deliberate) {
  constexpr size_t kMaxNameBytes = 256;
  Entry& entry = EntryOf(thread_id);
  if (entry.is_deliberate && !is_deliberate) return;
  const std::string valid = ValidUtf8(name.substr(0, kMaxNameBytes));
  entry.is_renamed = entry.is_renamed || (entry.stored_kinds != 0 && valid != entry.name);
  entry.name = valid;
  entry.is_deliberate = is_deliberate;
}

void ThreadNames::Apply(ChunkBuilder& builder) {
  for (Run& run : builder.chunk().runs) {
    if (run.line.kind == LineKind::kCounters) continue;
    Entry& entry = EntryOf(static_cast<uint32_t>(run.line.id));
    run.line.name = entry.name;
    entry.stored_kinds |= 1U << static_cast<int>(run.line.kind);
  }
}

void ThreadNames::AddRenamedLines(ChunkBuilder& builder, const PlaneOutput& output) {
  for (auto& [thread_id, entry] : entries_) {
    if (!std::exchange(entry.is_renamed, false)) continue;
    for (uint32_t kinds = entry.stored_kinds; kinds != 0; kinds &= kinds - 1) {
      builder.RunOf(output.Line(thread_id, static_cast<LineKind>(std::countr_zero(kinds))));
    }
  }
}

}  // namespace planetrace
