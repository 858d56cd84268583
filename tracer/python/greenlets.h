// Greenlets swap a thread's whole stack, and the interpreter reports no call or return for that.
// Each switch does raise the version of the thread's context variables, so the hooks watch that
// number, though only in a process that has imported greenlet. All of it needs the GIL.
#pragma once

#include <cstring>

#include "tracer/python/interpreter.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

inline bool has_greenlets;

// For when recording begins.
inline void LookForGreenlets() {
  has_greenlets = python.dict_item(python.modules(), "greenlet") != nullptr;
}

// For each function that is called for the first time since then.
inline void NoticeGreenletImport(const char* function_name) {
  if (strstr(function_name, "greenlet/__init__.py:") != nullptr) has_greenlets = true;
}

// PyThreadState::context_ver, which comes right before the id. asyncio's tasks raise it too.
inline uint64_t ContextVersion() {
  constexpr int kBeforeSerial = sizeof(uint64_t);
  return FieldAt<uint64_t>(python.current_thread(), python.layout.thread.serial - kBeforeSerial);
}

}  // namespace planetrace::agent

#pragma GCC visibility pop
