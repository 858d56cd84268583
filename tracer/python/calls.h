// Turns the interpreter's calls and returns into scopes. But for what is marked otherwise, all of
// it needs the GIL.
//
// A thread that hangs cannot record its own stack, so each thread's Python track goes through a
// stand-in writer. The tracer's thread writes the stack that it finds; the thread takes the writer
// over at its first call or return, and corrects what has changed.
//
// When the tracer starts again, it may write to a record that was taken over only if the GIL has
// changed hands since it stopped. Otherwise the thread may still be inside a hook, in the middle of
// an event, and its stack goes into a new record instead.
#pragma once

#include "tracer/agent/events.h"
#include "tracer/python/function_names.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

struct PythonThread {
  static constexpr uint32_t kMaxOpen = abi::kMaxDepth;
  // Stands for a C function in `calls`.
  static constexpr const void* kBuiltin = nullptr;

  uint32_t stack_check;  // The one at which its own thread last compared `calls` with its stack.
  uint32_t open;
  ThreadState* writer;  // Null while no thread has this record.
  uint32_t start;       // The start of the tracer that `open` and `calls` belong to.
  bool is_taken_over;
  bool is_replaced;  // Its thread must give it up for a newer record, at its next call or return.
  PythonThread* next;
  // The code object of each open scope. Interpreters leave some events unmatched: the end of a call
  // that is older than the hooks, a debugger's own frames.
  const void** calls;
  uint32_t capacity;  // Of `calls`, which is `first_calls` until the stack outgrows that.
  // Where there are greenlets, `stack_check` is never current, so that every event takes the slow
  // path and is checked for a switch. These say how things stood at the last comparison.
  uint32_t greenlet_check;
  uint64_t context_version;
  const void* outermost_frame;  // Tells one greenlet's stack from another's. Null if unknown.
  const void* first_calls[480];
};

extern __thread PythonThread* this_python_thread __attribute__((tls_model("initial-exec")));
// Gets a new number whenever every thread must look at its stack again. 0 while calls are not
// recorded.
extern std::atomic<uint32_t> current_stack_check;

// These four need no GIL.
void StartRecordingCalls();
void StopRecordingCalls();
// Returns the time at which it wrote its last stack, or 0 if there was none to write. It gives up
// when no capture is left, and another call then goes on from there.
inline constexpr uint64_t kStacksUnfinished = UINT64_MAX;
uint64_t RecordAllStacks();
void ResetCallsAfterFork();

// Call it with the GIL and outside any hook, which shows that no thread is inside one.
void NoteGilHandover();
// For when events were missed: each thread looks at its stack again.
void RecheckStacks();

// The rest is what the hooks call, and its slow halves.

// Null if nothing is being recorded.
PythonThread* JoinCalls();
void JoinCallsAtEntry(const void* code);
// IsUpToDate, for a process that has greenlets.
bool IsInSameGreenlet(const PythonThread* thread);
void BeginFunctionSlowly(PythonThread& thread, const void* code);
void BeginBuiltinSlowly(PythonThread& thread, const PyMethodDef& definition);
void EndCallsFrom(PythonThread& thread, uint32_t depth);
void EndFunctionSlowly(PythonThread& thread, const void* code);

// A definition that an extension freed may come back as another, hence the other fields.
struct BuiltinName {
  const PyMethodDef* definition;
  const char* text;
  const void* function;
  uint64_t cache;
};
extern BuiltinName builtin_names[4096];

inline BuiltinName& BuiltinNameOf(const PyMethodDef& definition) {
  const auto address = reinterpret_cast<uintptr_t>(&definition);
  return builtin_names[(address >> 5 ^ address >> 17) % std::size(builtin_names)];
}

inline bool IsUpToDate(const PythonThread* thread) {
  return thread != nullptr &&
         thread->stack_check == current_stack_check.load(std::memory_order_relaxed);
}

inline PythonThread* CallingThread() {
  PythonThread* thread = this_python_thread;
  return __builtin_expect(IsUpToDate(thread), 1) ? thread : JoinCalls();
}

inline bool IsInnermost(const PythonThread& thread, const void* call) {
  return thread.open - 1 < thread.capacity && thread.calls[thread.open - 1] == call;
}

__attribute__((always_inline)) inline bool TryBeginCall(PythonThread& thread, const void* call,
                                                        uint64_t cache) {
  ThreadState* writer = Writer::TryEnter(thread.writer);
  if (writer == nullptr) return false;
  const uint32_t depth = thread.open;
  const bool can = IsCachedIn(writer->epoch.load(std::memory_order_relaxed), cache) &&
                   depth < thread.capacity && CanWriteShort(*writer, depth);
  if (can) [[likely]] {
    thread.calls[depth] = call;
    writer->depth[static_cast<size_t>(Track::kPython)] = thread.open = depth + 1;
    WriteShort(*writer, abi::RecordType::kBegin, Track::kPython, depth, cache);
  }
  Writer::Leave(*writer);
  return can;
}

__attribute__((always_inline)) inline void EndInnermostCall(PythonThread& thread) {
  if (ThreadState* writer = Writer::TryEnter(thread.writer); writer != nullptr) [[likely]] {
    const bool ended = TryEndInnermost(*writer, Track::kPython);
    Writer::Leave(*writer);
    if (ended) [[likely]] {
      --thread.open;
      return;
    }
  }
  EndCallsFrom(thread, thread.open - 1);
}

inline void OnFunctionEntry(const void* code) {
  PythonThread* thread = this_python_thread;
  if (!IsUpToDate(thread)) [[unlikely]] {
    JoinCallsAtEntry(code);
    return;
  }
  const FunctionKey key = FunctionKey::Of(code);
  const CachedFunction& function = cached_functions[FirstPlaceOf(key)];
  if (function.key != key || !TryBeginCall(*thread, code, function.cache)) [[unlikely]] {
    BeginFunctionSlowly(*thread, code);
  }
}

inline void OnFunctionExit(const void* code) {
  PythonThread* thread = CallingThread();
  if (thread == nullptr) return;
  if (IsInnermost(*thread, code)) [[likely]] {
    EndInnermostCall(*thread);
  } else {
    EndFunctionSlowly(*thread, code);
  }
}

inline void OnBuiltinExit() {
  PythonThread* thread = CallingThread();
  if (thread != nullptr && IsInnermost(*thread, PythonThread::kBuiltin)) EndInnermostCall(*thread);
}

inline void OnBuiltinEntry(const PyMethodDef& definition) {
  PythonThread* thread = CallingThread();
  if (thread == nullptr) return;
  // Only Python code reports calls, so that one is over.
  if (IsInnermost(*thread, PythonThread::kBuiltin)) [[unlikely]] {
    EndCallsFrom(*thread, thread->open - 1);
  }
  const BuiltinName& name = BuiltinNameOf(definition);
  if (name.definition != &definition || name.text != definition.name ||
      name.function != definition.function ||
      !TryBeginCall(*thread, PythonThread::kBuiltin, name.cache)) [[unlikely]] {
    BeginBuiltinSlowly(*thread, definition);
  }
}

}  // namespace planetrace::agent

#pragma GCC visibility pop
