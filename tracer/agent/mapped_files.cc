#include "tracer/agent/mapped_files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cinttypes>
#include <cstdio>

#include "tracer/agent/connection.h"
#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

// Devices are not compared, since btrfs and overlayfs report other ones in /proc/PID/maps than to
// stat. overlayfs may also number its layers in an inode's high bits.
bool IsMappedFile(const struct stat& file, const abi::Mapping& mapping) {
  return S_ISREG(file.st_mode) &&
         static_cast<uint32_t>(file.st_ino) == static_cast<uint32_t>(mapping.inode);
}

// It looks first, since opening whatever else has taken the path could have effects.
int OpenIfMapped(const char* path, const abi::Mapping& mapping) {
  struct stat file {};
  if (stat(path, &file) != 0 || !IsMappedFile(file, mapping)) return -1;
  const int fd = static_cast<int>(
      syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK));
  if (fd < 0 || (syscall(SYS_fstat, fd, &file) == 0 && IsMappedFile(file, mapping))) return fd;
  CloseOwnFile(fd);
  return -1;
}

int OpenMapping(const abi::Mapping& mapping, std::string_view path) {
  char text[PATH_MAX];
  snprintf(text, sizeof text, "%.*s", static_cast<int>(path.size()), path.data());
  int fd = mapping.is_deleted != 0 ? -1 : OpenIfMapped(text, mapping);
  // These two lead to a file that has lost its path. The second takes a privilege.
  if (fd < 0) fd = OpenIfMapped("/proc/thread-self/exe", mapping);
  snprintf(text, sizeof text, "/proc/self/map_files/%" PRIx64 "-%" PRIx64, mapping.start,
           mapping.end);
  return fd < 0 ? OpenIfMapped(text, mapping) : fd;
}

}  // namespace

bool PassMappedFile(const abi::Mapping& mapping, std::string_view path) {
  const int fd = OpenMapping(mapping, path);
  if (fd < 0) return false;
  const bool was_sent =
      Connection::SendAside({abi::MessageType::kMappedFile, mapping.Ticket()}, fd);
  CloseOwnFile(fd);
  return was_sent;
}

}  // namespace planetrace::agent
