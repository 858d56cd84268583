// What a few instructions say of a frame, where call frame information does not suffice.
#pragma once

#include <cstdint>
#include <optional>

#include "server/stacks/elf_file.h"

namespace planetrace {

struct CallSite {
  // Empty for a call through a pointer or the procedure linkage table, which may lead anywhere.
  std::optional<uint64_t> target;
};

// Empty if no call ends at that address, which then is no return address.
std::optional<CallSite> CallBefore(const ElfFile& file, uint64_t address);

// For a function that sets up a frame pointer: how far its prologue leaves the stack pointer below
// that. It is further below if the function calls alloca or realigns the stack. 0 if unknown.
uint32_t BytesBelowFramePointer(const ElfFile& file, uint64_t function_start);

}  // namespace planetrace
