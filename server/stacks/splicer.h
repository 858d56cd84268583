// Joins a thread's native frames with its Python frames.
//
//   native, outermost first                    Python              spliced
//   _start ... Py_RunMain, loop                <module>, train     <module>, train
//   cfunction_call, THPFunction_apply, loop    forward (entry)     THPFunction_apply, forward
//   cfunction_call, deflate, memcpy                                deflate, memcpy
//
// Each call of the interpreter's loop runs the Python frames from one entry frame on. They are
// paired from the innermost, since the native stack may be cut short. What lies between two loops
// is a callback, and what lies within the innermost is the leaf. The interpreter's own frames, and
// the C library's that it calls, are left out, so pure Python has only Python frames.
//
// Many samples have no native stack of their own. A function must not show in two places for that,
// so the callbacks on a path and the last leaf at an instruction are remembered, and used for all.
#pragma once

#include <span>
#include <vector>

#include "proto/base/recent_map.h"
#include "server/stacks/resolved_frame.h"
#include "server/stacks/unwind_queue.h"
#include "tracer/abi/stack_records.h"

namespace planetrace {

class Splicer {
 public:
  using Frames = std::vector<ResolvedFrame>;

  // `python` has the innermost frame first, and `resolved` has the same frames. The result has the
  // outermost first.
  Frames Splice(const abi::ThreadSample& sample, std::span<const abi::PythonFrame> python,
                std::span<const ResolvedFrame> resolved, const std::optional<UnwoundStack>& native);

 private:
  static constexpr size_t kRemembered = 2048;

  struct Leaf {
    Frames frames;
    bool is_trusted;
    bool is_late;
  };
  // Where a thread was last seen blocked at an instruction.
  struct Wait {
    Frames leaf;
    uint32_t late_stacks_to_check;
  };
  // An entry frame, and a hash of the path to it.
  struct Entry {
    size_t index;
    uint64_t path;
  };

  static std::vector<Entry> EntriesOf(uint32_t thread_id, std::span<const abi::PythonFrame> python);
  void LearnCallbacks(std::span<const Entry> entries, const NativeTrace& trace, bool is_late);
  void CutAtRareFunction(Frames& leaf);
  Frames LeafOfBlocked(uint32_t thread_id, uint64_t python_key, const UnwoundStack& native);
  void RememberLeaf(uint32_t thread_id, uint64_t python_key, const UnwoundStack& native);
  Frames LeafOfRunnable(uint32_t thread_id, uint64_t python_key,
                        const std::optional<UnwoundStack>& native);

  RecentMap<Frames> callbacks_{kRemembered};         // By Entry::path.
  RecentMap<Leaf> leaves_{kRemembered};              // By the thread and its Python frames.
  RecentMap<Wait> waits_{kRemembered};               // Likewise.
  absl::flat_hash_map<size_t, uint32_t> sightings_;  // By the hash of a function's name.
  size_t leaves_in_period_ = 0;
};

}  // namespace planetrace
