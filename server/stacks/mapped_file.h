#pragma once

#include <sys/types.h>

#include <functional>
#include <string>

#include "proto/base/file.h"
#include "tracer/abi/native_stack.h"

namespace planetrace {

// A file whose code a sampled process runs, as that process describes it.
struct MappedFile {
  abi::Mapping mapping;
  std::string path;  // In the process's own mount namespace, without " (deleted)".
};

// Gives that file, open for reading, or an invalid descriptor. It must be the very file that is
// mapped: one that has only the same path would give wrong names. The caller checks that it is a
// regular ELF file with the mapped header.
//
// It runs on a thread of its own and may block. If it does so for seconds, the converter is
// destroyed meanwhile, so it must own all that it uses.
using OpenMappedFile = std::function<UniqueFd(const MappedFile& file)>;

// Where a process's files come from. Without `open`, native frames have only their libraries'
// names.
struct FileSource {
  uid_t user = 0;  // Who has opened them, and is charged for what they take.
  OpenMappedFile open;
};

}  // namespace planetrace
