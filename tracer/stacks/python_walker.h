// Reads the stack of a thread that goes on running meanwhile.
//
// A call takes tens of nanoseconds and a read a microsecond, so a walk that only followed pointers
// would join frames of different moments. One that waited for the stack to stand still would favour
// loops over code that makes calls. This one does neither:
//
// - From 3.11, ordinary frames lie side by side in the thread's data stack, which is copied in one
//   read. The pointer to the top frame is older than that snapshot, so it is only a hint: frames
//   that have returned since are taken off, and those that were called since are put on.
// - Other frames lie apart: those of generators and coroutines, and all in 3.10. Each read of a
//   caller is followed at once by a second read of its callee. If that is still there, the caller
//   was in that very call.
// - If it is not, the next few tries start from the same top frame again. A short function that is
//   called often so keeps the samples that fell on it.
// - The last tries settle for the callers of a frame that will not hold still.
//
// What can still pass unseen is a frame that ends and begins again between two reads.
#pragma once

#include <optional>
#include <span>

#include "tracer/stacks/python_frames.h"
#include "tracer/stacks/python_functions.h"
#include "tracer/stacks/python_threads.h"

namespace planetrace::stacks {

class PythonWalker {
 public:
  struct Frame {
    uintptr_t address;
    FrameHeader header;
    int32_t offset;
    uint16_t function;  // A guess, for PythonFunctions to confirm.
    bool is_in_snapshot;
    bool has_moved;  // It was gone or elsewhere by the time that its caller had been read.
  };

  PythonWalker(ProcessMemory memory, const PythonLayout& layout, PythonFunctions& functions)
      : memory_(memory), layout_(layout), functions_(functions) {}

  // False if every try was torn. A state that has been freed has no frames.
  bool Walk(const PythonThreads::State& state);
  // The outermost first.
  std::span<const Frame> frames() const { return {frames_, count_}; }
  bool lacks_outer_frames() const { return lacks_outer_frames_; }

 private:
  static constexpr size_t kPageBytes = 4096;
  static constexpr size_t kMostSnapshotBytes = 32 << 10;

  // Memory that the current try has read.
  struct Window {
    bool Holds(uintptr_t address, size_t bytes) const {
      return address - start < size && size - (address - start) >= bytes;
    }
    uintptr_t start;
    size_t size;
  };

  void BeginTry(const ThreadStateCopy& state);
  // These are the steps of a try. Each returns false if it is torn.
  bool FollowCallers(uintptr_t top);
  bool CheckCalls();
  bool FindRunningFrame();

  // A copy of the frame, or null.
  const char* Fetch(uintptr_t address);
  bool ReadThenRecheckCallee(const Window& window, char* to);
  // Fills in its function and offset. False if it is no frame.
  bool Identify(Frame& frame);
  uintptr_t EndOf(const Frame& frame) const;

  // A state that usually means a torn read, but that a thread can also be in for long.
  struct Doubt {
    // Counts this try. True once it has been the same in so many that it must be real.
    bool IsLasting(uintptr_t frame_address, uintptr_t frame_instruction);
    bool IsLasting(const Frame& frame) {
      return IsLasting(frame.address, frame.header.instruction);
    }

    uintptr_t address;
    uintptr_t instruction;
    int tries;
  };

  ProcessMemory memory_;
  const PythonLayout& layout_;
  PythonFunctions& functions_;

  bool may_drop_inner_frames_ = false;
  Doubt outermost_doubt_ = {};
  Doubt inner_doubt_ = {};

  size_t count_ = 0;
  bool lacks_outer_frames_ = false;
  bool has_snapshot_ = false;
  size_t pages_read_ = 0;
  Window snapshot_window_ = {};
  Window page_windows_[4] = {};
  char pages_[4][kPageBytes + PythonLayout::kMostFrameBytes];
  char snapshot_[kMostSnapshotBytes];
  Frame frames_[abi::kMaxPythonFrames];
};

}  // namespace planetrace::stacks
