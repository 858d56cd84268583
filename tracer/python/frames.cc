#include "tracer/python/frames.h"

#include <algorithm>
#include <cstdio>

#include "tracer/stacks/python_objects.h"

namespace planetrace::agent {

uint32_t FrameReader::ThreadIdOf(const PyThreadState* thread) const {
  stacks::ThreadStateCopy state(python.layout);
  const bool was_read = state.Read(memory_, reinterpret_cast<uintptr_t>(thread));
  return was_read ? stacks::ThreadIdOf(memory_, python.layout, state) : 0;
}

const void* FrameReader::FirstLocalOf(const void* frame) const {
  const auto reference = Field<uintptr_t>(frame, python.layout.frame.locals);
  return reinterpret_cast<const void*>(stacks::WithoutTagBits(reference));
}

FrameReader::Stack FrameReader::StackOf(const PyThreadState* thread,
                                        std::span<const void*> codes) const {
  size_t count = 0;
  const void* outermost_frame = nullptr;
  ForEachFrame(thread, codes.size(), [&](const void* frame, const void* code) {
    codes[count++] = code;
    outermost_frame = frame;
    return true;
  });
  return {codes.first(count), outermost_frame};
}

void FrameReader::NameOf(const void* code, FunctionName& name) const {
  constexpr size_t kMostFileBytes = sizeof name * 3 / 4;
  constexpr size_t kMostLineBytes = 16;
  const stacks::CodeHeader header =
      stacks::CodeHeader::Read(memory_, python, reinterpret_cast<uintptr_t>(code))
          .value_or(stacks::CodeHeader{});
  const stacks::PythonObjects objects(memory_, python);
  const auto append = [&objects](uintptr_t string, char* to, char* end) {
    const std::optional<std::string_view> text = objects.ReadString(string, {to, end});
    return text ? to + text->size() : std::fill_n(to, 1, '?');
  };
  char* to = append(header.file, name, name + kMostFileBytes);
  to += snprintf(to, kMostLineBytes, ":%d ", header.first_line);
  *append(header.name, to, name + sizeof name - 1) = '\0';
}

}  // namespace planetrace::agent
