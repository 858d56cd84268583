#include "server/stacks/splicer.h"

#include <algorithm>

#include "absl/hash/hash.h"

namespace planetrace {
namespace {

using NativeFrames = std::span<const NativeFrame>;  // The innermost first.

// Each chunk stores all its frames' names again. So of a longer run of native frames beside Python,
// only the ends are shown: what was called, and where the time goes.
constexpr size_t kShownOuterFrames = 3;
constexpr size_t kShownInnerFrames = 3;

ResolvedFrame GapFrame(const char* what) {
  return {std::make_shared<SampledFunction>(SampledFunction{FrameKind::kUnknown, what})};
}

bool IsInterpreterLoop(const NativeFrame& frame) {
  return frame.role == CodeRole::kInterpreterLoop;
}

// The outermost first. Beside Python, a run of a library's unnamed functions shows as one frame.
Splicer::Frames FramesWorthShowing(NativeFrames frames, bool is_beside_python) {
  Splicer::Frames shown;
  bool interpreter_is_caller = true;  // Or nothing is, as at the start of a thread.
  const NativeFrame* plumbing = nullptr;
  for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
    const CodeRole role = frame->role;
    if (role != CodeRole::kRuntime) {
      interpreter_is_caller = role == CodeRole::kInterpreter || IsInterpreterLoop(*frame) ||
                              role == CodeRole::kThreadStart;
    }
    if (interpreter_is_caller || role == CodeRole::kForeignCall) continue;
    if (role == CodeRole::kPlumbing) {
      plumbing = &*frame;
      continue;
    }
    const bool continues_library =
        !shown.empty() && shown.back().function->file == frame->function->file;
    const bool needs_symbol = is_beside_python || role == CodeRole::kRuntime;
    if (continues_library && !frame->has_symbol &&
        (needs_symbol || frame->function == frame->library)) {
      continue;
    }
    if (is_beside_python && continues_library &&
        shown.back().function->name == frame->function->name) {
      continue;
    }
    // The work may have been inlined into the plumbing, whose library then stands for it.
    if (shown.empty() && role == CodeRole::kRuntime && plumbing != nullptr) {
      shown.push_back({plumbing->library});
    }
    shown.push_back({frame->has_symbol || !needs_symbol ? frame->function : frame->library});
  }
  if (shown.empty() && plumbing != nullptr) shown.push_back({plumbing->library});
  if (is_beside_python && shown.size() > kShownOuterFrames + kShownInnerFrames) {
    shown.erase(shown.begin() + kShownOuterFrames, shown.end() - kShownInnerFrames);
  }
  return shown;
}

bool HasPython(const UnwoundStack& native) {
  return native.head.python.all != abi::PythonKeys::Of({}).all;
}

Splicer::Frames LeafOf(const UnwoundStack& native) {
  static const auto& too_slow = *new ResolvedFrame(GapFrame("(native frames not read in time)"));
  static const auto& cut_short = *new ResolvedFrame(GapFrame("(more frames)"));
  if (!native.trace) return {too_slow};
  const NativeFrames frames = native.trace->frames;
  if (HasPython(native)) {
    return FramesWorthShowing({frames.begin(), std::ranges::find_if(frames, IsInterpreterLoop)},
                              true);
  }
  Splicer::Frames shown = FramesWorthShowing(frames, false);
  // With nothing else to show, as while Python starts up, anything is better than an empty stack.
  if (shown.empty()) {
    for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
      shown.push_back({frame->function});
    }
  }
  if (!native.trace->is_whole && !shown.empty()) shown.insert(shown.begin(), cut_short);
  return shown;
}

bool BeginAlike(const Splicer::Frames& a, const Splicer::Frames& b) {
  return a.empty() || b.empty() ? a.empty() && b.empty()
                                : a[0].function->name == b[0].function->name;
}

}  // namespace

// The innermost first.
std::vector<Splicer::Entry> Splicer::EntriesOf(uint32_t thread_id,
                                               std::span<const abi::PythonFrame> python) {
  std::vector<Entry> entries;
  uint64_t path = thread_id;
  for (size_t i = python.size(); i-- > 0;) {
    path = absl::HashOf(path, python[i].function);
    if (python[i].is_entry != 0) entries.push_back({i, path});
    path = absl::HashOf(path, python[i].offset);
  }
  std::ranges::reverse(entries);
  return entries;
}

void Splicer::LearnCallbacks(std::span<const Entry> entries, const NativeTrace& trace,
                             bool is_late) {
  const NativeFrames frames = trace.frames;
  // They differ where a loop has yet to push its frame, and in a greenlet, whose native stack goes
  // on into that of the code that started it.
  const size_t loops = std::ranges::count_if(frames, IsInterpreterLoop);
  if (trace.is_whole ? loops != entries.size() : is_late || loops > entries.size()) return;
  auto loop = std::ranges::find_if(frames, IsInterpreterLoop);
  for (const Entry& entry : entries.first(loops)) {
    const auto outer_loop = std::find_if(loop + 1, frames.end(), IsInterpreterLoop);
    if (outer_loop == frames.end() && !trace.is_whole) return;
    Frames shown = FramesWorthShowing({loop + 1, outer_loop}, true);
    if (!shown.empty() || callbacks_.Find(entry.path) != nullptr) {
      callbacks_.Put(entry.path, std::move(shown));
    }
    loop = outer_loop;
  }
}

// A loop of small operators passes through hundreds of functions that each get a sample or two, and
// their names would take more room than all the samples. So once many have been shown lately, a
// function that is still rare counts as its caller.
void Splicer::CutAtRareFunction(Frames& leaf) {
  constexpr size_t kLeavesInPeriod = 1000;  // About as many as a chunk holds.
  constexpr size_t kFreelyShownFunctions = 80;
  constexpr uint32_t kSightingsToBeShown = 4;
  if (++leaves_in_period_ > kLeavesInPeriod) {
    leaves_in_period_ = 0;
    sightings_ = {};
  }
  size_t shown = leaf.size();
  for (size_t i = leaf.size(); i-- > 0;) {
    const uint32_t first = sightings_.size() < kFreelyShownFunctions ? kSightingsToBeShown : 0;
    uint32_t& count =
        sightings_.try_emplace(absl::HashOf(leaf[i].function->name), first).first->second;
    if (++count < kSightingsToBeShown) shown = i;
  }
  leaf.resize(shown);
}

// A thread that is woken waits for its core inside the system call. Its late stack is taken just
// after that has returned, and so may every time be of the next line: `time.sleep` would seem to
// call whatever follows it. The stack that the thread had while it was blocked there is exact, so
// the late ones are checked against it. That lasts only for a while, since an instruction that
// blocked once, say on a page fault, may do other things as a rule.
Splicer::Frames Splicer::LeafOfBlocked(uint32_t thread_id, uint64_t python_key,
                                       const UnwoundStack& native) {
  constexpr uint32_t kLateStacksToCheck = 32;
  Frames leaf = LeafOf(native);
  if (!native.trace || !HasPython(native)) return leaf;
  const uint64_t key = absl::HashOf(thread_id, python_key);
  const Leaf* known = leaves_.Find(key);
  if (known != nullptr && known->is_late && !BeginAlike(known->frames, leaf)) leaves_.Put(key, {});
  waits_.Put(key, {leaf, kLateStacksToCheck});
  return leaf;
}

// Within the microseconds until a late stack was taken, the thread may have reached its next line.
// So it is trusted only if the thread is still where it was, or the one before it began alike.
void Splicer::RememberLeaf(uint32_t thread_id, uint64_t python_key, const UnwoundStack& native) {
  const uint64_t key = absl::HashOf(thread_id, native.head.python.all);
  Leaf leaf{.frames = LeafOf(native),
            .is_trusted = native.head.python.all == python_key,
            .is_late = (native.head.flags & abi::NativeStack::kIsLate) != 0};
  if (const Wait* wait = leaf.is_late ? waits_.Find(key) : nullptr;
      wait != nullptr && wait->late_stacks_to_check > 0) {
    const bool is_of_next_line = !BeginAlike(wait->leaf, leaf.frames);
    waits_.Put(key, {wait->leaf, wait->late_stacks_to_check - 1});
    if (is_of_next_line) return;
  }
  if (HasPython(native)) CutAtRareFunction(leaf.frames);
  const Leaf* before = leaves_.Find(key);
  leaf.is_trusted |= before != nullptr && BeginAlike(before->frames, leaf.frames);
  leaves_.Put(key, std::move(leaf));
}

Splicer::Frames Splicer::LeafOfRunnable(uint32_t thread_id, uint64_t python_key,
                                        const std::optional<UnwoundStack>& native) {
  if (native && !native->trace) return LeafOf(*native);
  if (native && (native->head.flags & abi::NativeStack::kPythonMoved) == 0) {
    RememberLeaf(thread_id, python_key, *native);
  }
  const Leaf* leaf = leaves_.Find(absl::HashOf(thread_id, python_key));
  return leaf != nullptr && leaf->is_trusted ? leaf->frames : Frames();
}

Splicer::Frames Splicer::Splice(const abi::ThreadSample& sample,
                                std::span<const abi::PythonFrame> python,
                                std::span<const ResolvedFrame> resolved,
                                const std::optional<UnwoundStack>& native) {
  const abi::PythonKeys keys = abi::PythonKeys::Of(python);
  const std::vector<Entry> entries = EntriesOf(sample.thread_id, python);
  if (native && native->trace && native->head.python.callers == keys.callers) {
    LearnCallbacks(entries, *native->trace, (native->head.flags & abi::NativeStack::kIsLate) != 0);
  }

  Frames frames;
  auto entry = entries.rbegin();
  for (size_t i = python.size(); i-- > 0;) {
    if (entry != entries.rend() && entry->index == i) {
      const Frames* callback = callbacks_.Find((entry++)->path);
      if (callback != nullptr) frames.insert(frames.end(), callback->begin(), callback->end());
    }
    frames.push_back(resolved[i]);
  }

  Frames leaf;
  if (sample.activity == abi::Activity::kRunning ||
      sample.activity == abi::Activity::kWaitingForCore) {
    leaf = LeafOfRunnable(sample.thread_id, keys.all, native);
  } else if (native) {
    leaf = LeafOfBlocked(sample.thread_id, keys.all, *native);
  } else if (sample.activity == abi::Activity::kEnded) {
    leaves_.Put(absl::HashOf(sample.thread_id, keys.all), {});  // Its id will be used again.
  }
  frames.insert(frames.end(), leaf.begin(), leaf.end());
  return frames;
}

}  // namespace planetrace
