// The stacks that samples found in a whole session, and the time that was spent in each.
//
// They are finer than the nodes of Profile::code, which are by function: here a frame also has its
// running line, and time is kept apart for each state of the thread.
#pragma once

#include <tuple>
#include <vector>

#include "absl/container/btree_map.h"
#include "proto/scan/tree.h"
#include "proto/xplane/sample.h"

namespace planetrace::report {

// The index of a stack's innermost frame in SampledStacks. A caller's is below its callee's.
using StackId = uint32_t;
inline constexpr StackId kNoStack = 0;

struct StackAndState {
  StackId stack = kNoStack;
  ThreadActivity activity = ThreadActivity::kRunning;
  // The NameId of the system call, or of the thread that holds the GIL. Until a process has been
  // read to its end, and its threads' names are final, the latter is the thread's id.
  uint32_t detail = 0;

  auto operator<=>(const StackAndState&) const =
      default;  // NOLINT(modernize-use-nullptr): there is no 0.
};

struct SampledTime {
  double ns = 0;
  double timed_ns = 0;     // The part of it that timed calls have measured too.
  double compared_ns = 0;  // The part from the process's first step on.
  double samples = 0;      // A row that the selected time cuts counts in proportion.

  // What it adds to the times of a view.
  double untimed_ns() const { return ns - timed_ns; }
};

using StackTimes = absl::btree_map<StackAndState, SampledTime>;

// Once `times` is very large, all further stacks share the entries of one.
SampledTime& EntryOf(StackTimes& times, StackAndState key);

class SampledStacks {
 public:
  static constexpr size_t kMaxFrames = 1 << 20;

  struct Frame {
    StackId caller = kNoStack;
    NameId name = kNoName;
    int32_t line = 0;
    bool is_native = false;
    bool has_python = false;  // It or one of its callers is a Python frame.
    // A hash of the functions that ComparedNodeOf goes by.
    uint64_t functions = 0;
    NodeId node = kRoot;  // These two are caches.
    NodeId compared_node = kRoot;
  };

  SampledStacks();

  // Once it is full, a new frame's time stays with its caller, which is returned.
  StackId Push(StackId caller, const StackFrame& frame, Names& names);
  // The same for a frame of another profile, whose name has been taken over.
  StackId Push(StackId caller, NameId name, int32_t line, bool is_native);

  // The stack's node in `code`, which is added if need be.
  NodeId NodeOf(StackId stack, Tree& code);
  // The same for its Python frames alone, if it has any. Ranks are compared by these, since whether
  // a sample has native frames depends on the host and on the thread's state.
  NodeId ComparedNodeOf(StackId stack, Tree& code);

  // Counts one thread's samples in the views.
  void Add(const StackTimes& thread_times, Tree& code);

  // Adds the stacks of `other`, without their times, and returns their ids here. `names` is from
  // Names::Merge.
  std::vector<StackId> MergeStacks(const SampledStacks& other, const std::vector<NameId>& names);

  const Frame& operator[](StackId stack) const { return frames_[stack]; }
  StackId size() const { return frames_.size(); }
  bool overflowed() const { return overflowed_; }
  const StackTimes& times() const { return times_; }
  // The self time that samples add to a node of the code tree.
  double SelfNsOf(NodeId node) const { return node < self_ns_.size() ? self_ns_[node] : 0; }

 private:
  template <typename Extend>
  NodeId Resolve(StackId stack, NodeId Frame::*cache, Extend extend);
  NodeId ChildOf(NodeId parent, const Frame& frame, Tree& code);

  std::vector<Frame> frames_;
  absl::flat_hash_map<std::tuple<StackId, NameId, int32_t>, StackId> ids_;
  StackTimes times_;
  std::vector<double> self_ns_;
  bool overflowed_ = false;
};

// The two parts of a native frame's name, "deflate (libz.so.1)". The library may be empty.
struct NativeName {
  absl::string_view function;
  absl::string_view library;
};
NativeName SplitNativeName(absl::string_view name);

// Whether it is the C or C++ runtime, or Python itself. Every wait ends in one of these, so their
// frames say less about it than the frame that called them.
bool IsRuntimeLibrary(absl::string_view library);

}  // namespace planetrace::report
