#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "proto/base/file.h"
#include "server/agents/runtime_socket.h"
#include "server/daemon/daemon_flags.h"

namespace planetrace {

// The daemon's folders, which no other daemon can take while this lives.
class DaemonFolders {
 public:
  // Picks the defaults, and creates what is missing.
  static absl::StatusOr<DaemonFolders> Claim(const DaemonFlags& flags);

  // Keeps them from ageing, and makes and locks them again if they were removed.
  void Restore();

  const std::filesystem::path& runtime() const { return runtime_.path; }
  const std::filesystem::path& spool() const { return spool_.path; }

 private:
  struct Folder {
    std::filesystem::path path;
    std::filesystem::path lock_path;  // The folder itself, or a file in it.
    const char* flag = "";
    mode_t mode = 0;
    FolderOwner owner;
    UniqueFd lock;
  };

  static absl::Status Lock(Folder& folder);
  static absl::Status Restore(Folder& folder);

  Folder runtime_;
  Folder spool_;
  int64_t upkeeps_ = 0;
};

}  // namespace planetrace
