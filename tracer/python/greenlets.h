// Greenlets swap a thread's whole stack, and the interpreter reports no call or return for that.
// Each switch does raise the version of the thread's context variables, so the hooks watch that
// number, though only in a process that has imported greenlet. All of it needs the GIL.
#pragma once

#include <cstring>

#include "tracer/python/interpreter.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

inline bool IsGreenletImported() {
  // Late in finalization there is no sys.modules, and asking for it would abort the job.
  return python.is_initialized() != 0 && python.dict_item(python.modules(), "greenlet") != nullptr;
}

// A call of the code with this name shows that the job is importing it now.
inline bool IsGreenletsModule(const char* function_name) {
  return strstr(function_name, "greenlet/__init__.py:") != nullptr;
}

// PyThreadState::context_ver, which comes right before the id. asyncio's tasks raise it too.
inline uint64_t ContextVersion() {
  constexpr int kBeforeSerial = sizeof(uint64_t);
  return FieldAt<uint64_t>(python.current_thread(), python.layout.thread.serial - kBeforeSerial);
}

}  // namespace planetrace::agent

#pragma GCC visibility pop
