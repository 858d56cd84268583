#include "tracer/stacks/process_memory.h"

#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

namespace planetrace::stacks {

size_t ProcessMemory::ReadSome(uintptr_t address, void* to, size_t size) const {
  const iovec local{to, size};
  const iovec remote{reinterpret_cast<void*>(address), size};
  // The thread's own id, since the process's stops working once its main thread has ended.
  const long bytes = is_this_process() ? syscall(SYS_process_vm_readv, syscall(SYS_gettid), &local,
                                                 1, &remote, 1, 0)
                                       : pread(fd_, to, size, static_cast<off_t>(address));
  return bytes < 0 ? 0 : static_cast<size_t>(bytes);
}

}  // namespace planetrace::stacks
