#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "proto/base/file.h"

namespace planetrace {

// A memfd to share with a job. Its size is sealed, since a job that shrank it would end the daemon
// with SIGBUS. It is not valid after a failure, and errno then says why.
inline UniqueFd CreateSealedMemory(const char* name, size_t bytes) {
  UniqueFd fd(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd.valid() || ftruncate(fd.get(), static_cast<off_t>(bytes)) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return {};
  }
  return fd;
}

}  // namespace planetrace
