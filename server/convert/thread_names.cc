#include "server/convert/thread_names.h"

#include "proto/base/text.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {

void ThreadNames::Set(uint32_t thread_id, absl::string_view name, bool is_deliberate) {
  constexpr size_t kMaxNameBytes = 256;
  // A job that keeps making threads must not make this grow. The agent names its live threads
  // again whenever a capture stops.
  constexpr size_t kMaxThreads = 1 << 16;
  if (entries_.size() >= kMaxThreads) {
    absl::erase_if(entries_, [](const auto& entry) { return !entry.second.is_kept; });
    if (entries_.size() > kMaxThreads / 2) entries_.clear();
  }
  Entry& entry = entries_[thread_id];
  if (entry.is_deliberate && !is_deliberate) return;
  entry = {ValidUtf8(name.substr(0, kMaxNameBytes)), is_deliberate, entry.is_kept};
}

void ThreadNames::Keep(uint32_t thread_id) {
  if (const auto found = entries_.find(thread_id); found != entries_.end()) {
    found->second.is_kept = true;
  }
}

absl::string_view ThreadNames::Find(uint32_t thread_id) const {
  const auto found = entries_.find(thread_id);
  return found == entries_.end() ? absl::string_view() : found->second.name;
}

void ThreadNames::Apply(Chunk& chunk) const {
  for (Run& run : chunk.runs) {
    const bool is_thread = run.line.kind != LineKind::kCounters;
    run.line.name =
        std::string(is_thread ? Find(static_cast<uint32_t>(run.line.id)) : kCounterLine);
  }
}

}  // namespace planetrace
