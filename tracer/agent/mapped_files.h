// Passes the daemon the files that the process's code is in, which it needs to unwind and name
// native frames. A sidecar cannot see them, and a daemon that is root must not open a path for a
// job.
#pragma once

#include <string_view>

#include "tracer/abi/native_stack.h"

namespace planetrace::agent {

// False if the mapped file cannot be opened, as when it has been deleted or replaced, or cannot be
// sent. It takes descriptors, so it is for a thread that does not share the job's table.
bool PassMappedFile(const abi::Mapping& mapping, std::string_view path);

}  // namespace planetrace::agent
