// What /proc/PID/status says of a process's rights. Every user may read it.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>

#include "absl/strings/string_view.h"
#include "server/outside/credentials.h"

namespace planetrace {

struct ProcessStatus {
  template <typename Id>
  struct Ids {
    bool AreAll(Id id) const { return real == id && effective == id && saved == id; }

    Id real = 0;
    Id effective = 0;
    Id saved = 0;
  };

  // The rights that it has. Only root's capabilities count, and only in the daemon's user
  // namespace, since anyone can have all of them inside a namespace of their own.
  Credentials AsCredentials() const;

  Ids<uid_t> uid;
  Ids<gid_t> gid;
  uint64_t permitted_capabilities = 0;
  uint64_t effective_capabilities = 0;
  bool is_in_inner_pid_namespace = false;  // As in a container, when seen from the host.
  bool is_root_in_other_user_namespace = false;
};

std::optional<ProcessStatus> ParseProcessStatus(absl::string_view text);
// `folder` is like /proc/41. There is no result if the process has gone.
std::optional<ProcessStatus> ReadProcessStatus(const std::filesystem::path& folder);

std::filesystem::path ProcFolderOf(pid_t pid);

}  // namespace planetrace
