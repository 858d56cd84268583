// Reads small files in /proc with bare system calls. In the agent, descriptors have the same
// numbers as the job's, and another preloaded library would take them for the job's if libc saw
// them.
#pragma once

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <span>
#include <string_view>

namespace planetrace::stacks {

// -1, with errno set, on failure.
inline int OpenProcFile(int folder_fd, const char* path) {
  return static_cast<int>(syscall(SYS_openat, folder_fd, path, O_RDONLY | O_CLOEXEC));
}

inline void CloseProcFile(int fd) {
  if (fd >= 0) syscall(SYS_close, fd);
}

// The kernel writes the text anew for each read. Empty, with errno set, on failure.
inline std::string_view ReadProcFile(int fd, std::span<char> buffer) {
  const long size = fd < 0 ? 0 : syscall(SYS_pread64, fd, buffer.data(), buffer.size(), 0L);
  return {buffer.data(), size < 0 ? 0 : static_cast<size_t>(size)};
}

inline std::string_view ReadProcFile(int folder_fd, const char* path, std::span<char> buffer) {
  const int fd = OpenProcFile(folder_fd, path);
  const std::string_view text = ReadProcFile(fd, buffer);
  CloseProcFile(fd);
  return text;
}

}  // namespace planetrace::stacks
