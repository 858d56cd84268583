// Whose daemon the agent obeys: root's, its own user's, and that of PLANETRACE_DAEMON_UID.
//
// In a user namespace, as in a rootless container, the kernel calls every user that is not mapped
// into it by one overflow uid, as a rule 65534. That may be root or any stranger, so the uid
// decides nothing. Such a daemon is obeyed only where no stranger could have put its socket:
//
//   - in /run/planetrace, which only root can make, and only the container's maker can mount
//   - in a folder of the job's own user, which the kernel can tell whatever the uids look like
//   - in PLANETRACE_RUNTIME_DIR, if the job vouches for that folder by naming the overflow uid
//
// The first two must not be writable by other users.
#pragma once

#include <sys/types.h>

namespace planetrace::agent {

inline constexpr char kSystemRuntimeFolder[] = "/run/planetrace";

struct DaemonSettings {
  uid_t named_uid = 0;           // PLANETRACE_DAEMON_UID, or root.
  bool is_folder_named = false;  // Whether PLANETRACE_RUNTIME_DIR is set.
};

// `socket` is connected to a daemon in `folder`. It takes descriptors, so it is for a thread that
// has a table of its own.
bool IsTrustedDaemon(int socket, const char* folder, DaemonSettings settings);

}  // namespace planetrace::agent
