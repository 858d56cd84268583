#include "tracer/agent/daemon_trust.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <charconv>
#include <string_view>

#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

// Whether the uid may stand for users who are not mapped into this process's user namespace.
bool MayBeUnmapped(uid_t uid) {
  char text[64];
  uid_t overflow_uid = 65534;
  std::from_chars(text, text + ReadSmallFile("/proc/sys/kernel/overflowuid", text, sizeof text),
                  overflow_uid);
  if (uid != overflow_uid) return false;
  // Where all users are mapped, the map is one line, whose last number counts them.
  const std::string_view map(text, ReadSmallFile("/proc/self/uid_map", text, sizeof text));
  return !map.ends_with(" 4294967295\n");
}

bool OthersMayWrite(const struct stat& folder) {
  return (folder.st_mode & (S_IWGRP | S_IWOTH)) != 0;
}

bool IsGuardedSystemFolder(std::string_view path) {
  struct stat parent {};
  struct stat folder {};
  if (path.ends_with('/')) path.remove_suffix(1);
  if (path != kSystemRuntimeFolder || stat("/run", &parent) != 0 ||
      stat(kSystemRuntimeFolder, &folder) != 0) {
    return false;
  }
  return !OthersMayWrite(parent) && !OthersMayWrite(folder);
}

bool IsOwnPrivateFolder(const char* path) {
  // The kernel allows O_NOATIME to the owner alone.
  const int fd = static_cast<int>(
      syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_NOATIME));
  if (fd < 0) return false;
  struct stat folder {};
  const bool is_private = syscall(SYS_fstat, fd, &folder) == 0 && !OthersMayWrite(folder);
  CloseOwnFile(fd);
  return is_private;
}

}  // namespace

bool IsTrustedDaemon(int socket, const char* folder, DaemonSettings settings) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (syscall(SYS_getsockopt, socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return false;
  if (peer.uid == 0) return true;
  if (!MayBeUnmapped(peer.uid)) return peer.uid == geteuid() || peer.uid == settings.named_uid;
  return IsGuardedSystemFolder(folder) || IsOwnPrivateFolder(folder) ||
         (settings.is_folder_named && peer.uid == settings.named_uid);
}

}  // namespace planetrace::agent
