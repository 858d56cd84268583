#pragma once

#include <utility>
#include <vector>

#include "proto/scan/profile.h"

namespace planetrace::report {

// The events that are open on one thread, as nodes of one tree. It adds up the nodes' self times:
// an event's length goes to its own node, and is taken from its parent's.
//
// Events can overlap without nesting, as the ranges of two asyncio tasks do. Both then keep their
// whole length, side by side, and their parent loses the time that they share only once.
//
// This runs for every event of a session, which is why so much of it is forced inline.
class CallStack {
 public:
  struct Entry : Interval {
    NodeId node = kRoot;
    NodeId op = kRoot;  // The innermost operator, in Profile::ops.
    bool is_step = false;
  };

  CallStack(Tree& tree, const Interval& selected) : tree_(tree), selected_(selected) {
    *top_ = {{{INT64_MIN / 2, INT64_MAX}}};
  }
  CallStack(CallStack&&) = default;  // A copy's `top_` would point into the original.

  // Closes the entries that the event is not inside of, and returns the one that it is inside. Two
  // tracers' clocks differ a little, so an event that is mostly inside another and ends just after
  // it is still its child.
  const Entry& ParentOf(const Interval& event) {
    constexpr int64_t kMaxSkewPs = 50'000'000;
    const int64_t inside_until_ps = event.end_ps - std::min(kMaxSkewPs, (event.ps() + 1) >> 1);
    return CloseUntil(inside_until_ps);
  }

  // The same for a Python call, which is inside whatever was open when it began, give or take the
  // rounding of times. If it outlasts that, its return was not recorded.
  const Entry& CallerOf(const Interval& call) {
    constexpr int64_t kRoundingPs = 1'000'000;
    return CloseUntil(call.start_ps + std::min(kRoundingPs, call.ps() >> 1));
  }

  // What is open at an instant, which need not be the start of an event of this stack.
  const Entry& At(int64_t time_ps) { return CloseUntil(time_ps); }

  // Opens an event inside the entry that ParentOf or CallerOf has just returned.
  [[gnu::always_inline]] void Push(const Entry& entry, int64_t selected_ps) {
    Open& parent = *top_;
    const uint32_t op_at = parent.op_at;
    if (parent.node != kRoot) {
      const int64_t taken_ps = Take(parent, parent.children_end_ps, entry, selected_ps);
      AddSelfTime(parent.node, -taken_ps);
      if (taken_ps != selected_ps) tree_[parent.node].overlap_ps += selected_ps - taken_ps;
    }
    AddSelfTime(entry.node, selected_ps);
    if (top_ == &entries_.back()) Grow();
    Open& open = *++top_;
    open.start_ps = open.children_end_ps = open.operators_end_ps = entry.start_ps;
    open.end_ps = entry.end_ps;
    open.node = entry.node;
    open.op = entry.op;
    open.is_step = entry.is_step;
    open.op_at = op_at;
  }

  // Call it after the Push of an operator. Returns the time that it takes from the operator around
  // it, which need not be its parent: there may be other scopes in between.
  [[gnu::always_inline]] int64_t EnterOperator(int64_t selected_ps) {
    Open& outer = entries_[std::exchange(top_->op_at, top_ - entries_.data())];
    return Take(outer, outer.operators_end_ps, *top_, selected_ps);
  }

  // The tree sums over all threads. From `now_ps` on, this also keeps the self times of this thread
  // alone, and forgets any that it kept before.
  void KeepOwnTimes(int64_t now_ps) {
    keeps_own_times_ = true;
    own_ps_.assign(tree_.size(), 0);
    At(now_ps);
    for (const Open* open = top_; open != entries_.data(); --open) {
      const int64_t left_ps = selected_.OverlapPs(now_ps, open->end_ps);
      own_ps_[open->node] += left_ps;
      own_ps_[open[-1].node] -= left_ps;
    }
  }
  const std::vector<int64_t>& own_ps() const { return own_ps_; }  // By node.

 private:
  struct Open : Entry {
    uint32_t op_at = 0;            // The index in `entries_` of the innermost operator.
    int64_t children_end_ps = 0;   // The latest end of any child so far.
    int64_t operators_end_ps = 0;  // The same for the operators directly inside an operator.
  };

  const Entry& CloseUntil(int64_t time_ps) {
    Open* top = top_;
    while (top->end_ps <= time_ps) --top;
    return *(top_ = top);
  }

  // The part of `child` that is inside `parent`, and that no earlier child has taken.
  [[gnu::always_inline]] int64_t Take(const Interval& parent, int64_t& taken_until_ps,
                                      const Interval& child, int64_t selected_ps) const {
    const int64_t from_ps = std::exchange(taken_until_ps, std::max(taken_until_ps, child.end_ps));
    if (from_ps <= child.start_ps && child.end_ps <= parent.end_ps) return selected_ps;
    return selected_.OverlapPs(std::max(from_ps, child.start_ps),
                               std::min(child.end_ps, parent.end_ps));
  }

  [[gnu::always_inline]] void AddSelfTime(NodeId node, int64_t ps) {
    tree_[node].self_ps += ps;
    if (!keeps_own_times_) return;
    if (node >= own_ps_.size()) GrowOwnTimes();
    own_ps_[node] += ps;
  }

  [[gnu::cold, gnu::noinline]] void Grow() {
    const std::ptrdiff_t depth = top_ - entries_.data();
    entries_.resize(2 * entries_.size());
    top_ = entries_.data() + depth;
  }
  [[gnu::cold, gnu::noinline]] void GrowOwnTimes() { own_ps_.resize(tree_.size()); }

  Tree& tree_;
  Interval selected_;
  std::vector<Open> entries_ = std::vector<Open>(4);  // The first is the root, which never closes.
  Open* top_ = entries_.data();
  bool keeps_own_times_ = false;
  std::vector<int64_t> own_ps_;
};

}  // namespace planetrace::report
