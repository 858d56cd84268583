// Finds the names that `threading` gives threads, which the kernel does not know before
// Python 3.14. For each thread it reads what Python would spell
// sys.modules["threading"]._active[ident]._name.
#pragma once

#include "tracer/stacks/python_objects.h"
#include "tracer/stacks/python_threads.h"
#include "tracer/stacks/record_sink.h"

namespace planetrace::stacks {

class PythonThreadNames {
 public:
  PythonThreadNames(ProcessMemory memory, const PythonRuntime& runtime, RecordSink& sink)
      : memory_(memory), runtime_(runtime), objects_(memory, runtime), sink_(sink) {}

  // Once a tick. Writes the names of new threads, and looks at the others in turn, since a job may
  // rename them.
  void Write(PythonThreads& threads);

 private:
  // The entries of threading._active. None until `threading` has been imported.
  PythonObjects::Entries ActiveThreads(uintptr_t interpreter);
  bool IsRunningPython(const PythonThreads::State& state) const;
  void WriteNameOf(PythonThreads::State& state, const PythonObjects::Entries& active);

  ProcessMemory memory_;
  const PythonRuntime& runtime_;
  PythonObjects objects_;
  RecordSink& sink_;
  uint64_t ticks_ = 0;
  uintptr_t modules_ = 0;  // The sys.modules in which `active_` was found.
  uintptr_t active_ = 0;
  uintptr_t name_key_ = 0;
  // Searching sys.modules reads every key, so it is not done often, nor twice for the same entries.
  PythonObjects::Entries searched_modules_;
  uint64_t next_search_tick_ = 0;
};

}  // namespace planetrace::stacks
