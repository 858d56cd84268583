// What CPython's frames and code objects say, whichever version they are of.
#pragma once

#include <optional>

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
};

// From 3.14 on, the lowest bits of a frame's pointer to an object say how the reference is counted.
inline uintptr_t WithoutTagBits(uintptr_t reference) { return reference & ~uintptr_t{3}; }

// The fields of a PyCodeObject that never change.
struct CodeHeader {
  // How much of the object Decode looks at. At most PythonLayout::kMostCodeBytes.
  static size_t Bytes(const PythonLayout& layout);
  // These two give none if it is no code object, or has been freed.
  static std::optional<CodeHeader> Decode(const PythonRuntime& runtime, const char* copy);
  static std::optional<CodeHeader> Read(ProcessMemory memory, const PythonRuntime& runtime,
                                        uintptr_t code);
  bool operator==(const CodeHeader&) const = default;
  // From 3.13 the interpreter may put a frame of its own under an __init__. Its code has that name
  // for its file as well as its function.
  bool is_shim() const { return file == name && first_line == 0; }

  uintptr_t file;
  uintptr_t name;
  uintptr_t line_table;
  int32_t first_line;
  uint32_t version;  // 0 if it has none.
  // These two are 0 in 3.10.
  uint32_t instruction_bytes;
  uint32_t frame_bytes;  // What a call takes of its thread's data stack.
};

// Calls `visit(frame, code)` for each frame of Python code among `limit` frames from `top`
// outwards, for as long as that returns true. It is for a stack that stands still, or where a
// mistake is corrected later. PythonWalker is for the others.
template <typename Visitor>
void ForEachFrame(ProcessMemory memory, const PythonRuntime& runtime, uintptr_t top, size_t limit,
                  Visitor&& visit) {
  char copy[PythonLayout::kMostFrameBytes];
  for (uintptr_t address = top; address != 0 && limit > 0; --limit) {
    if (!memory.Read(address, copy, FrameHeader::Bytes(runtime.layout))) return;
    const FrameHeader frame = FrameHeader::Decode(runtime.layout, copy);
    const std::optional<CodeHeader> code =
        frame.is_marker ? std::nullopt : CodeHeader::Read(memory, runtime, frame.code);
    if (code && !code->is_shim() && !visit(address, frame.code)) return;
    address = frame.caller;
  }
}

}  // namespace planetrace::stacks
