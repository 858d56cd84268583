// Who may connect, and whose processes they see.
#pragma once

#include <sys/socket.h>
#include <sys/types.h>

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "proto/base/address.h"
#include "server/outside/credentials.h"

namespace planetrace {

// What holds for every caller that comes in by one listener, and as one user if that is known.
struct AccessPolicy {
  std::string token;  // Empty: none is asked for.
  std::optional<uid_t> only_uid;
  std::string description;  // Empty: callers are known by their addresses.
  std::string pod;          // Unless it is empty, calls that name another pod are refused.
  // With a pod and a token, callers may answer `challenge` in place of sending the token.
  // proto/base/pod_proof.h says how.
  std::string challenge;
  int port = 0;  // The listener's.

  absl::Status refusal;   // Unless it is OK, nobody gets in.
  bool is_owner = false;  // The kernel vouches that the caller is root or the daemon's user.
  // As in Caller.
  std::optional<Credentials> reader;
  std::string why_no_reader;

  // `authorization` is the value of the caller's header.
  absl::Status Check(absl::string_view authorization) const;
};

struct TcpListener {
  Address address;
  AccessPolicy policy;
  // PEM text. No certificate: no TLS.
  std::string certificate;
  std::string key;
  std::string client_ca;

  bool has_credentials() const { return !policy.token.empty() || !client_ca.empty(); }

  // On loopback without credentials, each user gets PolicyForUser in place of `policy`.
  bool asks_kernel = false;
};

// For a caller on this machine, whose user the kernel vouches for.
AccessPolicy PolicyForUser(uid_t uid);
// On the Unix socket the kernel also names the caller's group and process.
AccessPolicy PolicyForPeer(const ucred& peer);

// Takes a time that tells nothing of `secret`, not even its length.
bool MatchesSecret(absl::string_view offered, absl::string_view secret);

}  // namespace planetrace
