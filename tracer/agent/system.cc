#include "tracer/agent/system.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <charconv>
#include <cstring>

namespace planetrace::agent {
namespace {

int OpenOwnFile(const char* path) {
  return static_cast<int>(syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC));
}

}  // namespace

void* MapPrivate(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return memory == MAP_FAILED ? nullptr : memory;
}

size_t ReadSmallFile(const char* path, char* data, size_t capacity, off_t offset) {
  const int fd = OpenOwnFile(path);
  if (fd < 0) return 0;
  const long size = syscall(SYS_pread64, fd, data, capacity, offset);
  CloseOwnFile(fd);
  return size < 0 ? 0 : static_cast<size_t>(size);
}

bool ForEachNumberedEntry(const char* folder, void (*visit)(uint32_t number)) {
  const int fd = OpenOwnFile(folder);
  if (fd < 0) return false;
  alignas(dirent64) char entries[4096];
  for (long size = 0; (size = syscall(SYS_getdents64, fd, entries, sizeof entries)) > 0;) {
    for (const char* at = entries; at < entries + size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(at);
      const char* name = at + offsetof(dirent64, d_name);
      uint32_t number = 0;
      if (std::from_chars(name, name + strlen(name), number).ec == std::errc()) visit(number);
      at += entry->d_reclen;
    }
  }
  CloseOwnFile(fd);
  return true;
}

}  // namespace planetrace::agent
