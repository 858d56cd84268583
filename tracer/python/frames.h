// Reads the interpreter's threads, stacks and function names straight from its memory. That runs
// none of its code, so it also works while another thread holds the GIL.
#pragma once

#include <optional>
#include <span>

#include "tracer/python/interpreter.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

using FunctionName = char[1024];

// A list of threads that is read while it changes may seem to loop.
inline constexpr int kMostPythonThreads = 1 << 16;

class FrameReader {
 public:
  // Without the GIL anything may be freed at any time, so the kernel does the reading: what comes
  // back may be stale, but a bad address is only an error.
  enum class Gil { kHeld, kNotHeld };
  explicit FrameReader(Gil gil) : gil_(gil) {}

  // Memory that was read without the GIL. Neighbouring fields and frames then cost one system call
  // between them. It is never refreshed, so keep it for one stack only.
  struct Cache {
    static constexpr size_t kBlockBytes = 512;  // No block spans two pages.
    static constexpr size_t kBlocks = 64;
    uintptr_t addresses[kBlocks] = {};
    char blocks[kBlocks][kBlockBytes];
  };
  explicit FrameReader(Cache& cache) : gil_(Gil::kNotHeld), cache_(&cache) {}

  // Zero where it cannot be read.
  template <typename Value = const void*>
  Value Field(const void* structure, int offset) const {
    Value value{};
    if (structure == nullptr) return value;
    // NOLINTNEXTLINE(bugprone-sizeof-expression): many fields are pointers.
    const bool was_read = Read(static_cast<const char*>(structure) + offset, &value, sizeof value);
    return was_read ? value : Value{};
  }

  // Calls `visit(thread)` for each of the main interpreter's, the newest first. Without the GIL, it
  // misses the rest if a thread ends while it is being visited.
  template <typename Visitor>
  void ForEachThread(Visitor&& visit) const {
    PyThreadState* thread = python.newest_thread(python.main_interpreter());
    for (int i = 0; thread != nullptr && i < kMostPythonThreads; ++i) {
      visit(thread);
      thread = Field<PyThreadLinks>(thread, 0).next;
    }
  }

  // Fills the start of `threads` with the same, and checks each link of the list both ways. Empty
  // if the list changed under it, and it is then worth another try.
  std::optional<std::span<const PyThreadState*>> ListThreads(
      std::span<const PyThreadState*> threads) const;

  // Calls `visit(frame, code)` for each frame of Python code among the thread's innermost `limit`,
  // from the innermost outwards, for as long as that returns true.
  template <typename Visitor>
  void ForEachFrame(const PyThreadState* thread, size_t limit, Visitor&& visit) const {
    const PythonLayout& layout = python.layout;
    const void* frame =
        Field(layout.c_frame == 0 ? thread : Field(thread, layout.c_frame), layout.top_frame);
    for (; frame != nullptr && limit > 0; --limit, frame = Field(frame, layout.caller)) {
      const void* code = CodeOf(frame);
      if (code != nullptr && !visit(frame, code)) return;
    }
  }

  // The frame's first argument or variable.
  const void* FirstLocalOf(const void* frame) const;

  // The kernel's id, or 0.
  uint32_t ThreadIdOf(const PyThreadState* thread) const;
  // Fills the start of `codes` with the stack's code objects, the innermost first.
  std::span<const void*> StackOf(const PyThreadState* thread, std::span<const void*> codes) const;
  // "/path/file.py:12 Class.function".
  void NameOf(const void* code, FunctionName& name) const;

 private:
  // For a field that may hold a _PyStackRef.
  const void* ObjectAt(const void* frame, int offset) const;
  // Null for a frame that the interpreter keeps only for its own bookkeeping.
  const void* CodeOf(const void* frame) const;
  bool Read(const void* from, void* to, size_t size) const;
  char* AppendString(const void* string, char* to, const char* end) const;

  Gil gil_;
  Cache* cache_ = nullptr;
};

}  // namespace planetrace::agent

#pragma GCC visibility pop
