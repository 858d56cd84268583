// How the daemon looks to a process in a container. It is worked out from the texts of
// /proc/PID/uid_map and /proc/PID/mountinfo, which any user may read.
#pragma once

#include <sys/types.h>

#include <optional>

#include "absl/strings/string_view.h"

namespace planetrace {

// What a process in another user namespace calls `uid`. Nothing if that is not mapped there.
std::optional<uid_t> UidInside(absl::string_view uid_map, uid_t uid);

// Whether a process with `their_mounts` has, under any name, what is `folder` with `own_mounts`.
// `folder` is absolute and has no links. True also if the texts do not tell.
bool SeesFolder(absl::string_view their_mounts, absl::string_view own_mounts,
                absl::string_view folder);

}  // namespace planetrace
