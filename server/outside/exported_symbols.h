// Finds what another process's program and libraries export, as its dynamic linker would.
//
// It reads their dynamic sections from the process's memory and opens no file. So it does not
// matter which mount namespace they are in, or whether they have been deleted or replaced.
#pragma once

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/outside/open_process.h"
#include "tracer/stacks/python_stacks.h"

namespace planetrace {

// In the 64-bit ELF file that is loaded at `image`. 0 if it defines no such symbol. The memory is
// not trusted.
uintptr_t FindExportedSymbol(stacks::ProcessMemory memory, uintptr_t image, absl::string_view name);

// Looks in the program, then in libpython and the C library. The process must outlive it.
class ExportedSymbols final : public stacks::SymbolSource {
 public:
  explicit ExportedSymbols(const OpenProcess& process) : process_(process) {}

  uintptr_t AddressOf(const char* name) const override;

 private:
  void ListImages() const;

  const OpenProcess& process_;
  mutable std::vector<uintptr_t> images_;
  mutable absl::Time listed_ = absl::InfinitePast();
};

// The process's variables as they are now, each as "NAME=value". Unlike /proc/PID/environ, they
// include those that it has set itself. Empty if they cannot be found.
std::vector<std::string> ReadCurrentEnvironment(const OpenProcess& process);

}  // namespace planetrace
