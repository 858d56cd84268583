// Who may connect, and whose processes they see.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/capture/coordinator.h"
#include "server/daemon/daemon_flags.h"
#include "server/daemon/metrics_server.h"

namespace planetrace {

// What holds for every caller that comes in by one listener, and as one user if that is known.
struct Door {
  std::string token;  // Empty: none is asked for.
  std::optional<uid_t> only_uid;
  std::string description;  // Empty: callers are known by their addresses.

  absl::Status refusal;   // Unless it is OK, nobody gets in.
  bool is_owner = false;  // The kernel vouches that the caller is root or the daemon's user.

  // `authorization` is the value of the caller's header.
  absl::Status Check(absl::string_view authorization) const;
};

struct TcpListener {
  Address address;
  Door door;
  // PEM text. No certificate: no TLS.
  std::string certificate;
  std::string key;
  std::string client_ca;

  bool has_credentials() const { return !door.token.empty() || !client_ca.empty(); }

  // On loopback without credentials, each user gets DoorForUser in place of `door`.
  bool asks_kernel = false;
};

// Loads the credentials for an address, and refuses flags that would let strangers in.
absl::StatusOr<TcpListener> PlanTcpListener(const Address& address, const DaemonFlags& flags);

// For a caller on this machine, whose user the kernel vouches for.
Door DoorForUser(uid_t uid);

// Whose processes a request for metrics may learn of. On loopback that is as for any other call.
MetricsServer::Identify MetricsAccess(const Address& address, std::string token);

// Takes a time that tells nothing of `secret`, not even its length.
bool MatchesSecret(absl::string_view offered, absl::string_view secret);

}  // namespace planetrace
