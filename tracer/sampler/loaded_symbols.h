#pragma once

#include <link.h>

#include <cstdint>

#include "tracer/stacks/process_memory.h"
#include "tracer/stacks/python_stacks.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// Finds what this process's Python exports, by reading the dynamic linker's tables as a debugger
// does. dlsym would wait for the linker's lock, which a job holds for as long as it loads a
// library, and a job that hangs there is one to sample. It also misses a libpython loaded with
// RTLD_LOCAL.
class LoadedSymbols final : public stacks::SymbolSource {
 public:
  explicit LoadedSymbols(stacks::ProcessMemory memory) : memory_(memory) {}

  uintptr_t AddressOf(const char* name) const override;

 private:
  // Stops at the first object for which `visit(link_map)` gives an address, and returns that.
  template <typename Visitor>
  uintptr_t FindInObjects(Visitor&& visit) const;
  uintptr_t FindIn(const link_map& object, const char* name) const;

  const stacks::ProcessMemory memory_;
  mutable bool has_python_ = false;
  // Stands for the objects that were loaded when none of them was Python.
  mutable uintptr_t objects_without_python_ = 0;
};

}  // namespace planetrace::agent

#pragma GCC visibility pop
