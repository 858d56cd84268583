#pragma once

#include "server/outside/credentials.h"
#include "server/outside/open_process.h"
#include "server/stacks/mapped_file.h"

namespace planetrace {

// Opens the files that a process has mapped, in its own mount namespace and with those credentials.
// A file that was deleted is found only if it is the
// program itself, or with CAP_SYS_ADMIN or CAP_CHECKPOINT_RESTORE.
OpenMappedFile OpenerOfMappedFiles(ProcessKey key, const Credentials& credentials);

}  // namespace planetrace
