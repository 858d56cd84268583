#include "server/agents/runtime_socket.h"

#include <fcntl.h>

#include <algorithm>

#include "proto/base/address.h"
#include "proto/base/status.h"
#include "server/log.h"

namespace planetrace {

bool KeepFresh(const std::filesystem::path& path, const struct stat& original) {
  constexpr time_t kMaxAgeSeconds = 60;
  struct stat info {};
  if (stat(path.c_str(), &info) != 0 || info.st_dev != original.st_dev ||
      info.st_ino != original.st_ino) {
    return false;
  }
  if (time(nullptr) - std::min(info.st_atime, info.st_mtime) > kMaxAgeSeconds) {
    utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  }
  return true;
}

// Without a trailing slash, with which lstat would follow a link.
FolderOwner::FolderOwner(const std::filesystem::path& folder)
    : folder_(folder.has_filename() ? folder : folder.parent_path()) {
  struct stat info {};
  if (lstat(folder_.c_str(), &info) == 0) name_owner_ = info.st_uid;
  if (stat(folder_.c_str(), &info) == 0) folder_owner_ = info.st_uid;
}

absl::Status FolderOwner::Check() const {
  struct stat name {};
  struct stat folder {};
  if (lstat(folder_.c_str(), &name) != 0 || stat(folder_.c_str(), &folder) != 0) {
    return ErrnoError("cannot open " + folder_.string());
  }
  if ((name.st_uid == name_owner_ || name.st_uid == geteuid()) &&
      (folder.st_uid == folder_owner_ || folder.st_uid == geteuid())) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(folder_.string() + " now belongs to another user: remove it");
}

RuntimeSocket::RuntimeSocket(std::filesystem::path path, int type)
    : path_(std::move(path)), type_(type), owner_(path_.parent_path()) {}

absl::Status RuntimeSocket::Listen() {
  ASSIGN_OR_RETURN(UniqueFd listener, ListenOnUnixSocket(path_, type_ | SOCK_NONBLOCK));
  // The folder's own mode decides who can reach the socket. Callers are then told apart by uid.
  if (chmod(path_.c_str(), 0666) != 0 || stat(path_.c_str(), &identity_) != 0) {
    return ErrnoError("cannot listen on " + path_.string());
  }
  listener_ = std::move(listener);
  return absl::OkStatus();
}

// A daemon that was killed leaves a socket that refuses connections.
bool RuntimeSocket::IsVacant() const {
  const absl::StatusOr<SocketAddress> address = SocketAddress::OfUnixPath(path_);
  const UniqueFd probe(socket(AF_UNIX, type_ | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  return address.ok() && connect(probe.get(), address->get(), address->size) != 0 &&
         (errno == ENOENT || errno == ECONNREFUSED);
}

bool RuntimeSocket::Restore() {
  if (KeepFresh(path_, identity_) || !owner_.Check().ok() || !IsVacant()) return false;
  if (const absl::Status status = Listen(); !status.ok()) {
    static LogLimiter limiter(absl::Minutes(1));
    if (limiter.IsDue()) Log(Severity::kError, "cannot restore", {{"why", MessageOf(status)}});
    return false;
  }
  Log(Severity::kWarning, "restored", {{"path", path_}});
  return true;
}

void RuntimeSocket::Close() {
  if (listener_.valid() && KeepFresh(path_, identity_)) unlink(path_.c_str());
  listener_ = UniqueFd();
}

}  // namespace planetrace
