#include "proto/scan/tree.h"

#include <utility>

namespace planetrace::report {

Tree::Tree() {
  nodes_.reserve(kMaxNodes);
  nodes_.emplace_back();
  links_.push_back({.key = UINT32_MAX});
  Child(kRoot, kOtherNames);
}

// All buckets are looked up and prefetched before any is written, so that no lookup waits for a
// write.
void Tree::Flush() {
  const size_t count = std::exchange(call_count_, 0);
  std::array<int64_t*, kBatchSize> buckets;
  for (size_t i = 0; i < count; ++i) {
    buckets[i] = nodes_[calls_[i].first].calls.FindBucket(calls_[i].second);
    if (buckets[i] != nullptr) __builtin_prefetch(buckets[i]);
  }
  size_t left = 0;
  for (size_t i = 0; i < count; ++i) {
    if (buckets[i] == nullptr) {
      calls_[left++] = calls_[i];
    } else {
      nodes_[calls_[i].first].calls.AddTo(*buckets[i], calls_[i].second);
    }
  }
  for (size_t i = 0; i < left; ++i) nodes_[calls_[i].first].calls.Add(calls_[i].second, budget_);
}

std::vector<NodeId> Tree::Merge(const Tree& other, const std::vector<NameId>& names) {
  std::vector<NodeId> ids(other.size(), kRoot);
  for (NodeId id = kRoot + 1; id < other.size(); ++id) {
    const Node& from = other[id];
    const NodeId parent = ids[from.parent];
    if (HasRoomFor(parent, from.kind)) {
      ids[id] = FindOrAdd(parent, names[from.name], from.kind);
    } else {
      // A child's id is above its parent's, and Find gives 0 if there is none.
      ids[id] = std::max(parent, Find(parent, names[from.name], from.kind));
    }
    Node& node = nodes_[ids[id]];
    node.self_ps += from.self_ps;
    node.overlap_ps += from.overlap_ps;
    node.device_ps += from.device_ps;
    if (ids[id] != parent) node.calls.Merge(from.calls, budget_);
  }
  if (other.is_coarse()) budget_.bytes = 0;
  return ids;
}

NodeId Tree::FindOrAdd(NodeId parent, NameId name, Kind kind) {
  const uint64_t key = uint64_t{parent} << 32 | KeyOf(name, kind);
  if (const auto found = children_.find(key); found != children_.end()) return found->second;
  if (overflowed()) return parent == kRoot ? kOverflow : parent;
  nodes_.push_back({parent, name, kind});
  links_.push_back({.key = KeyOf(name, kind)});
  return children_[key] = size() - 1;
}

NodeId Tree::Find(NodeId parent, NameId name, Kind kind) const {
  const auto found = children_.find(uint64_t{parent} << 32 | KeyOf(name, kind));
  return found == children_.end() ? kRoot : found->second;
}

NodeId Tree::FindRoot(NameId name, Kind kind) {
  const uint32_t key = KeyOf(name, kind);
  if (key >= roots_.size()) roots_.resize(key + 1);
  return roots_[key] = FindOrAdd(kRoot, name, kind);
}

NodeId Tree::FindChild(NodeId parent, NameId name, Kind kind) {
  const NodeId child = FindOrAdd(parent, name, kind);
  if (child == parent) return child;
  const NodeId last = std::exchange(links_[parent].last_child, child);
  if (last != kRoot) links_[last].successor = child;
  return child;
}

}  // namespace planetrace::report
