// Finds a function's call frame information in a file's .eh_frame, whose format is in the Linux
// Standard Base. It reads that one entry, where libdw would keep the whole section in memory.
#pragma once

#include <optional>
#include <string>

#include "server/stacks/elf_file.h"

namespace planetrace {

// A frame description entry, with what its common information entry adds.
struct FrameDescription {
  uint64_t start = 0;  // Of the function.
  uint64_t size = 0;
  bool is_signal_frame = false;
  std::string factors;  // The two alignment factors and the return address's register, as stored.
  std::string initial_instructions;
  std::string instructions;
};

// Empty if no entry covers that address. Also if running its instructions could take much time or
// memory, as with a register number in the millions, for each of which libdw would allocate a rule.
std::optional<FrameDescription> FindFrameDescription(const ElfFile& file, uint64_t address);

}  // namespace planetrace
