#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/scan/analysis_types.h"

namespace planetrace::report {

using NodeId = uint32_t;
inline constexpr NodeId kRoot = 0;

// Tells apart nodes of one name, such as an operator's time on the host and on the device.
enum class Kind : uint8_t {
  kPlain,
  kGradient,
  kHost,
  kDevice,
  kCompute,
  kCommunication,
  kCopy,
  kNative
};

constexpr Kind NodeKindOf(DeviceWorkKind work) {
  if (work == DeviceWorkKind::kCompute) return Kind::kCompute;
  return work == DeviceWorkKind::kCopy ? Kind::kCopy : Kind::kCommunication;
}

// Native frames are many, and would crowd out the Python frames of the processes that are read
// last. So they may fill only this much of a table.
constexpr size_t RoomForNative(size_t capacity) { return capacity / 4 * 3; }

struct Node {
  NodeId parent = kRoot;
  NameId name = kNoName;
  Kind kind = Kind::kPlain;
  SumPs self_ps = 0;     // Of timed events. SampledStacks has the time that samples add.
  SumPs overlap_ps = 0;  // The time of its children that overlaps, or lies beyond its end.
  SumPs device_ps = 0;   // The GPU work that was launched from this node itself.
  Durations calls;
};

// Time by path of names, summed over all that was scanned. A flat list is a tree of one level. A
// parent's id is below its children's, so that no walk needs recursion.
class Tree {
 public:
  static constexpr size_t kMaxNodes = 250'000;

  Tree();

  // Once the tree is full, the time of a new child stays with its parent, which is returned.
  [[gnu::always_inline]] NodeId Child(NodeId parent, NameId name, Kind kind = Kind::kPlain) {
    const uint32_t key = KeyOf(name, kind);
    if (parent == kRoot) {
      if (key < roots_.size() && roots_[key] != kRoot) return roots_[key];
      return FindRoot(name, kind);
    }
    // Programs repeat themselves, so a child mostly follows the same sibling as last time. Checking
    // that guess is much cheaper than a hash lookup.
    Link& from = links_[parent];
    const NodeId expected = links_[from.last_child].successor;
    if (links_[expected].key != key) return FindChild(parent, name, kind);
    return from.last_child = expected;
  }

  bool HasRoomFor(NodeId parent, Kind kind) const {
    return kind != Kind::kNative || parent == kRoot || size() < RoomForNative(kMaxNodes);
  }
  // kRoot if there is no such child.
  NodeId Find(NodeId parent, NameId name, Kind kind) const;

  // Calls are added to Node::calls in batches, so that their cache misses overlap. Call Flush
  // before reading them.
  [[gnu::always_inline]] void AddCall(NodeId node, int64_t ps) {
    calls_[call_count_++] = {node, ps};
    if (call_count_ == calls_.size()) Flush();
  }
  void Flush();

  // Adds the nodes and times of `other`, which has been flushed, and returns their ids here.
  // `names` is from Names::Merge.
  std::vector<NodeId> Merge(const Tree& other, const std::vector<NameId>& names);

  Node& operator[](NodeId id) { return nodes_[id]; }
  const Node& operator[](NodeId id) const { return nodes_[id]; }
  NodeId size() const { return nodes_.size(); }
  bool overflowed() const { return nodes_.size() == kMaxNodes; }
  bool is_coarse() const { return budget_.bytes <= 0; }
  bool HasCalls() const {
    return std::any_of(nodes_.begin(), nodes_.end(),
                       [](const Node& node) { return node.calls.count() > 0; });
  }

  // Adds each node's value to those of all its ancestors.
  template <typename Value>
  void SumUpwards(std::vector<Value>& values) const {
    for (NodeId id = size() - 1; id > kRoot; --id) values[nodes_[id].parent] += values[id];
  }

 private:
  static constexpr NodeId kOverflow = 1;
  static constexpr size_t kBatchSize = 128;

  struct Link {
    uint32_t key = 0;  // The root's key matches no name, so a guess of the root always fails.
    NodeId last_child = kRoot;
    NodeId successor = kRoot;  // The sibling that came after it last time.
  };

  static uint32_t KeyOf(NameId name, Kind kind) { return name << 3 | static_cast<uint32_t>(kind); }
  NodeId FindOrAdd(NodeId parent, NameId name, Kind kind);
  NodeId FindRoot(NameId name, Kind kind);
  NodeId FindChild(NodeId parent, NameId name, Kind kind);

  std::vector<Node> nodes_;
  std::vector<Link> links_;    // By node.
  std::vector<NodeId> roots_;  // By key.
  std::array<std::pair<NodeId, int64_t>, kBatchSize> calls_;
  size_t call_count_ = 0;
  absl::flat_hash_map<uint64_t, NodeId> children_;
  MemoryBudget budget_;
};

}  // namespace planetrace::report
