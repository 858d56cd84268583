#include "server/convert/scope_history.h"

#include <algorithm>
#include <cstring>

#include "server/stacks/record_parts.h"

namespace planetrace {
namespace {

constexpr size_t kChangesPerBlock = 1024;
constexpr ScopeHistory::Context kForgotten = ~uint64_t{0};

// A scope is stored as one of these for itself and one for each stat, each followed by its text.
struct StoredItem {
  uint64_t bits;
  uint32_t key_size;
  uint32_t text_size;
  uint64_t kind;
};

void StoreItem(std::string& out, uint64_t kind, uint64_t bits, absl::string_view key,
               absl::string_view text) {
  const StoredItem item{bits, static_cast<uint32_t>(key.size()), static_cast<uint32_t>(text.size()),
                        kind};
  out.append(reinterpret_cast<const char*>(&item), sizeof item);
  out.append(key.data(), key.size()).append(text.data(), text.size());
}

bool LoadScope(absl::string_view bytes, ScopeHistory::Scope& scope) {
  for (bool is_first = true; !bytes.empty(); is_first = false) {
    StoredItem item{};
    if (!TakePart(bytes, item)) return false;
    if (item.kind == 0 || size_t{item.key_size} + item.text_size > bytes.size()) return false;
    const absl::string_view key = bytes.substr(0, item.key_size);
    const absl::string_view text = bytes.substr(item.key_size, item.text_size);
    bytes.remove_prefix(key.size() + text.size());
    if (is_first) {
      scope = {static_cast<LineKind>(item.kind), static_cast<uint32_t>(item.bits), key};
      scope.needs = std::bit_cast<Selection>(static_cast<uint32_t>(item.bits >> 32));
    } else {
      scope.stats.push_back({key, {static_cast<StatKind>(item.kind), item.bits, text}});
    }
  }
  return true;
}

}  // namespace

ScopeHistory::ScopeHistory(const std::filesystem::path& scratch_folder, size_t memory_bytes,
                           uint64_t log_bytes)
    : log_(scratch_folder, log_bytes, memory_bytes) {}

uint64_t ScopeHistory::Append(const void* data, size_t size) {
  log_.Write(end_, data, size);
  return std::exchange(end_, end_ + size);
}

ScopeHistory::Node ScopeHistory::Store(const Scope& scope) {
  scratch_.clear();
  StoreItem(scratch_, static_cast<uint64_t>(scope.kind),
            uint64_t{scope.needs.AsTag()} << 32 | scope.thread_id, scope.name, "");
  for (const auto& [key, value] : scope.stats) {
    StoreItem(scratch_, static_cast<uint64_t>(value.kind), value.bits, key, value.text);
  }
  return {0, Append(scratch_.data(), scratch_.size()), scratch_.size()};
}

void ScopeHistory::Spill(Changes& changes) {
  const std::vector<Change>& recent = changes.recent;
  if (recent.empty()) return;
  changes.spilled.push_back({recent[0].time_ns,
                             Append(recent.data(), recent.size() * sizeof(Change)),
                             static_cast<uint32_t>(recent.size())});
  changes.recent.clear();
}

void ScopeHistory::Record(Changes& changes, int64_t time_ns, Context context) {
  changes.last_ns = std::max(changes.last_ns, time_ns);
  if (changes.recent.size() == kChangesPerBlock) Spill(changes);
  changes.recent.push_back({changes.last_ns, context});
}

void ScopeHistory::StoreOpenScopesAgain(Thread& thread) {
  Context parent = 0;
  for (OpenScope& open : thread.open) {
    scratch_.resize(open.node.scope_bytes);
    log_.Read(open.node.scope_at, scratch_.data(), scratch_.size());
    open.node = {0, Append(scratch_.data(), scratch_.size()), scratch_.size()};
    if (open.step != 0 && open.step == current_step_) {
      open.step = current_step_ = Append(&open.node, sizeof open.node);
      Record(steps_, steps_.last_ns, open.step);
    }
    open.node.parent = parent;
    parent = open.context = Append(&open.node, sizeof open.node);
  }
  if (parent != 0) Record(thread.scopes, thread.scopes.last_ns, parent);
}

// The log is a ring. Before it comes round, this copies forward the scopes that are still open,
// such as an epoch's, and drops the index of what it has overwritten.
void ScopeHistory::Renew() {
  renewed_at_ = end_;
  // One block that is gone stays, so that its times read as forgotten and not as empty.
  const auto prune = [this](Changes& changes) {
    std::vector<Block>& spilled = changes.spilled;
    const auto held =
        std::ranges::find_if(spilled, [this](const Block& block) { return Holds(block.offset); });
    const bool holds_any = held != spilled.end() || !changes.recent.empty();
    if (held != spilled.begin()) spilled.erase(spilled.begin() + 1, held);
    return holds_any;
  };
  prune(steps_);
  for (auto next = threads_.begin(); next != threads_.end();) {
    const auto entry = next++;
    Thread& thread = entry->second;
    StoreOpenScopesAgain(thread);
    const bool has_scopes = prune(thread.scopes);
    if (!prune(thread.collectives) && !has_scopes) threads_.erase(entry);
  }
}

ScopeHistory::Context ScopeHistory::Open(const Scope& scope, uint32_t key, int64_t time_ns,
                                         bool is_step) {
  if (end_ - renewed_at_ > log_.capacity() / 4) Renew();
  Thread& thread = threads_[scope.thread_id];
  if (thread.open.size() == kMaxLevels) return 0;
  OpenScope open{key, Store(scope)};
  if (is_step) {
    open.step = current_step_ = Append(&open.node, sizeof open.node);
    Record(steps_, time_ns, open.step);
  }
  if (!thread.open.empty()) open.node.parent = thread.open.back().context;
  open.context = Append(&open.node, sizeof open.node);
  thread.open.push_back(open);
  Record(thread.scopes, time_ns, open.context);
  return open.step;
}

void ScopeHistory::Close(uint32_t thread_id, uint32_t key, int64_t time_ns) {
  Thread& thread = threads_[thread_id];
  std::vector<OpenScope>& open = thread.open;
  size_t at = open.size();
  while (at > 0 && open[at - 1].key != key) --at;
  if (at-- == 0) return;
  if (open[at].step != 0 && open[at].step == current_step_) Record(steps_, time_ns, 0);
  open.erase(open.begin() + static_cast<ptrdiff_t>(at));
  for (; at < open.size(); ++at) {
    open[at].node.parent = at == 0 ? 0 : open[at - 1].context;
    open[at].context = Append(&open[at].node, sizeof(Node));
  }
  Record(thread.scopes, time_ns, open.empty() ? 0 : open.back().context);
}

void ScopeHistory::EndThread(uint32_t thread_id) {
  const auto found = threads_.find(thread_id);
  if (found == threads_.end()) return;
  Spill(found->second.scopes);
  found->second.scopes.recent = std::vector<Change>();
  found->second.open = std::vector<OpenScope>();
}

void ScopeHistory::AddCollective(const Scope& scope, int64_t from_ns,
                                 std::optional<int64_t> to_ns) {
  if (scope.thread_id == 0) return;
  if (end_ - renewed_at_ > log_.capacity() / 4) Renew();
  const Node node = Store(scope);
  const Context context = Append(&node, sizeof node);
  Changes& changes = threads_[scope.thread_id].collectives;
  Record(changes, from_ns, context);
  if (to_ns) return Record(changes, *to_ns, 0);
  // One that a CUDA callback reported can arrive after those that its thread launched later.
  std::vector<Change>& recent = changes.recent;
  if (from_ns == changes.last_ns || (from_ns < recent[0].time_ns && !changes.spilled.empty()))
    return;
  recent.pop_back();
  const auto is_later = [](int64_t time, const Change& change) { return time < change.time_ns; };
  recent.insert(std::upper_bound(recent.begin(), recent.end(), from_ns, is_later),
                {from_ns, context});
}

ScopeHistory::Context ScopeHistory::At(const Changes& changes, int64_t time_ns) {
  const auto is_later = [](int64_t time, const Change& change) { return time < change.time_ns; };
  const std::vector<Change>& recent = changes.recent;
  if (!recent.empty() && recent[0].time_ns <= time_ns) {
    return (std::upper_bound(recent.begin(), recent.end(), time_ns, is_later) - 1)->context;
  }
  const auto after =
      std::upper_bound(changes.spilled.begin(), changes.spilled.end(), time_ns,
                       [](int64_t time, const Block& block) { return time < block.first_ns; });
  if (after == changes.spilled.begin()) return 0;
  const Block& block = *(after - 1);
  if (!Holds(block.offset)) return kForgotten;
  Context context = kForgotten;
  for (size_t low = 0, high = block.changes; low < high;) {
    const size_t middle = (low + high) / 2;
    Change change{};
    log_.Read(block.offset + middle * sizeof change, &change, sizeof change);
    if (is_later(time_ns, change)) {
      high = middle;
    } else {
      low = middle + 1;
      context = change.time_ns == 0 && change.context == 0 ? kForgotten : change.context;
    }
  }
  return context;
}

ScopeHistory::Context ScopeHistory::ScopesAt(uint32_t thread_id, int64_t time_ns) {
  const auto found = threads_.find(thread_id);
  return found == threads_.end() ? 0 : At(found->second.scopes, time_ns);
}

ScopeHistory::Context ScopeHistory::StepAt(int64_t time_ns) { return At(steps_, time_ns); }

ScopeHistory::Context ScopeHistory::CollectiveAt(uint32_t thread_id, int64_t time_ns) {
  const auto found = threads_.find(thread_id);
  return found == threads_.end() ? 0 : At(found->second.collectives, time_ns);
}

bool ScopeHistory::Load(Context context, Stack& stack) {
  stack.scopes.clear();
  stack.storage.clear();
  for (Node node{.parent = context}; node.parent != 0;) {
    if (node.parent >= end_ || !Holds(node.parent) || stack.scopes.size() == kMaxLevels) {
      return false;
    }
    log_.Read(node.parent, &node, sizeof node);
    if (!Holds(node.scope_at) || node.scope_bytes > end_ - node.scope_at) return false;
    std::string& bytes = stack.storage.emplace_back(node.scope_bytes, '\0');
    log_.Read(node.scope_at, bytes.data(), bytes.size());
    if (!LoadScope(bytes, stack.scopes.emplace_front())) return false;
  }
  return true;
}

}  // namespace planetrace
