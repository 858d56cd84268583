// The daemon's files usually lie under /tmp, where cleaners remove whatever looks old.
#pragma once

#include <sys/stat.h>

#include <filesystem>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/base/file.h"

namespace planetrace {

// How often the daemon looks whether its folders and sockets are still there.
inline constexpr absl::Duration kUpkeepPeriod = absl::Seconds(4);

// Whether `path` still names the file that `original` describes. If so, keeps its times recent.
// The file must be open, or another could have taken its inode number.
bool KeepFresh(const std::filesystem::path& path, const struct stat& original);

// Once a folder is gone, another user can make one of that name. This tells theirs from ours.
class FolderOwner {
 public:
  FolderOwner() = default;
  // Whoever owns the folder now is trusted with it, and so is the daemon's user.
  explicit FolderOwner(const std::filesystem::path& folder);

  absl::Status Check() const;

 private:
  std::filesystem::path folder_;
  uid_t name_owner_ = 0;  // Differs from the folder's own if the name is a symbolic link.
  uid_t folder_owner_ = 0;
};

// A non-blocking, listening Unix socket in the runtime folder, which is removed with this object.
class RuntimeSocket {
 public:
  RuntimeSocket(std::filesystem::path path, int type);
  ~RuntimeSocket() { Close(); }

  // Replaces whatever has that name. For a daemon that has just locked the folder.
  absl::Status Listen();
  // Listens again if the socket was removed, provided that its folder is back and no other daemon
  // has taken its place. Returns true if fd() is now a new descriptor.
  bool Restore();
  void Close();

  int fd() const { return listener_.get(); }
  const std::filesystem::path& path() const { return path_; }

 private:
  bool IsVacant() const;

  const std::filesystem::path path_;
  const int type_;
  const FolderOwner owner_;
  UniqueFd listener_;
  struct stat identity_ {};
};

}  // namespace planetrace
