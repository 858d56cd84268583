// Which user is at the other end of a TCP connection within this machine.
#pragma once

#include <sys/types.h>

#include "absl/status/statusor.h"

namespace planetrace {

// A relay connects to loopback from this address for a caller who is not the daemon's own user,
// so that the far end does not take that caller for the user who owns the relay's socket.
inline constexpr char kRelayedCallerAddress[] = "127.80.84.82";

// The user whose socket is the peer of `connection`, as the kernel knows it. Root of the machine
// counts as 0, also where a pod's user namespace has no number for it. PERMISSION_DENIED whenever
// there is doubt.
absl::StatusOr<uid_t> UserOfPeer(int connection);

}  // namespace planetrace
