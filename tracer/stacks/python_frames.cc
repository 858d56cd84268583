#include "tracer/stacks/python_frames.h"

#include <algorithm>

namespace planetrace::stacks {

FrameHeader FrameHeader::Decode(const PythonLayout& layout, const char* copy) {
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
  constexpr uint8_t kOwnedByInterpreter = 3;
  constexpr uint8_t kOwnedByCStack = 4;
  frame.instruction = FieldIn(copy, fields.instruction);
  frame.is_marker = owner == kOwnedByInterpreter || owner == kOwnedByCStack;
  frame.is_entry = fields.is_entry != 0 && FieldIn<uint8_t>(copy, fields.is_entry) != 0;
  if (fields.stack_top != 0) {
    // The interpreter keeps a running frame's stack pointer in a register, and -1 in the frame.
    const bool is_running = FieldIn<int32_t>(copy, fields.stack_top) == -1;
    frame.status = is_running ? Status::kRunning : Status::kNotRunning;
  }
  return frame;
}

size_t CodeHeader::Bytes(const PythonLayout& layout) {
  const PythonLayout::Code& fields = layout.code;
  return std::max(
             {fields.file, fields.name, fields.line_table, fields.first_line, fields.version}) +
         sizeof(uintptr_t);
}

std::optional<CodeHeader> CodeHeader::Decode(const PythonRuntime& runtime, const char* copy) {
  // An object that has been freed keeps its type, but the allocator puts a pointer or 0 where its
  // count of references was. From 3.14, that word's top 16 bits are flags.
  const uint64_t references = FieldIn<uint64_t>(copy, 0) << 16 >> 16;
  if (FieldIn(copy, kObjectTypeAt) != runtime.types.code || references == 0 ||
      references > UINT32_MAX) {
    return std::nullopt;
  }
  const PythonLayout::Code& fields = runtime.layout.code;
  CodeHeader header = {.file = FieldIn(copy, fields.file),
                       .name = FieldIn(copy, fields.name),
                       .line_table = FieldIn(copy, fields.line_table),
                       .first_line = FieldIn<int32_t>(copy, fields.first_line),
                       .version = fields.version == 0 ? 0 : FieldIn<uint32_t>(copy, fields.version),
                       .instruction_bytes = 0,
                       .frame_bytes = 0};
  if (fields.instructions != 0) {
    header.instruction_bytes = FieldIn<uint32_t>(copy, kObjectSizeAt) * sizeof(uint16_t);
    const uint32_t slots =
        FieldIn<uint32_t>(copy, fields.local_count) + FieldIn<uint32_t>(copy, fields.stack_size);
    header.frame_bytes = runtime.layout.frame.locals + slots * sizeof(uintptr_t);
  }
  return header;
}

std::optional<CodeHeader> CodeHeader::Read(ProcessMemory memory, const PythonRuntime& runtime,
                                           uintptr_t code) {
  char copy[PythonLayout::kMostCodeBytes];
  if (code == 0 || !memory.Read(code, copy, Bytes(runtime.layout))) {
    return std::nullopt;
  }
  return Decode(runtime, copy);
}

}  // namespace planetrace::stacks
