// What one of CPython's frames says, whichever version it is of.
#pragma once

#include "tracer/stacks/python_layout.h"

namespace planetrace::stacks {

struct FrameHeader {
  // How much of a frame Decode looks at. At most PythonLayout::kMostFrameBytes.
  static size_t Bytes(const PythonLayout& layout) {
    return layout.minor == 10 ? layout.frame.owner + 1 : layout.frame.locals;
  }
  static FrameHeader Decode(const PythonLayout& layout, const char* copy);

  enum class Status : uint8_t {
    kUnknown,  // From 3.14, a frame says only that it has returned, by having no code.
    kRunning,  // It runs its own instructions, or is in a call of native code.
    // From 3.11 to 3.13: it is in a direct call of Python code, or has not begun, or has ended.
    kNotRunning,
    kOffStack,  // In 3.10: it has not begun, is suspended or has ended.
  };

  uintptr_t caller;
  uintptr_t code;
  uintptr_t instruction;  // Its address. In 3.10, its offset.
  Status status;
  // From 3.12, native code puts a marker under the frame that it calls. A marker has no code.
  bool is_marker;
  bool is_entry;  // Before 3.12, the frame that it calls says so itself.
  bool is_generator;
};

// From 3.14 on, the lowest bits of a frame's pointer to an object say how the reference is counted.
inline uintptr_t WithoutTagBits(uintptr_t reference) { return reference & ~uintptr_t{3}; }

inline FrameHeader FrameHeader::Decode(const PythonLayout& layout, const char* copy) {
  const PythonLayout::Frame& fields = layout.frame;
  const auto owner = FieldIn<uint8_t>(copy, fields.owner);
  FrameHeader frame = {};
  frame.caller = FieldIn(copy, fields.caller);
  frame.code = WithoutTagBits(FieldIn(copy, fields.code));
  if (layout.minor == 10) {
    constexpr uint8_t kExecuting = 0;  // In enum _framestate.
    frame.instruction = FieldIn<int32_t>(copy, fields.instruction) * intptr_t{sizeof(uint16_t)};
    frame.status = owner == kExecuting ? Status::kRunning : Status::kOffStack;
    frame.is_entry = true;
    return frame;
  }
  // In enum _frameowner.
  constexpr uint8_t kOwnedByGenerator = 1;
  constexpr uint8_t kOwnedByInterpreter = 3;
  constexpr uint8_t kOwnedByCStack = 4;
  frame.instruction = FieldIn(copy, fields.instruction);
  frame.is_marker = owner == kOwnedByInterpreter || owner == kOwnedByCStack;
  frame.is_entry = fields.is_entry != 0 && FieldIn<uint8_t>(copy, fields.is_entry) != 0;
  frame.is_generator = owner == kOwnedByGenerator;
  if (fields.stack_top != 0) {
    // The interpreter keeps a running frame's stack pointer in a register, and -1 in the frame.
    const bool is_running = FieldIn<int32_t>(copy, fields.stack_top) == -1;
    frame.status = is_running ? Status::kRunning : Status::kNotRunning;
  }
  return frame;
}

}  // namespace planetrace::stacks
