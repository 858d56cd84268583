#include "server/rpc/access.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <array>

#include "absl/strings/strip.h"
#include "proto/base/secrets.h"
#include "proto/base/status.h"
#include "server/rpc/socket_owner.h"

namespace planetrace {
namespace {

std::array<unsigned char, SHA256_DIGEST_LENGTH> Sha256(absl::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return digest;
}

absl::Status CheckExposure(const TcpListener& listener, const DaemonFlags& flags) {
  const std::string address = listener.address.ToString();
  if (flags.all_users && !listener.has_credentials()) {
    return absl::InvalidArgumentError(
        absl::StrCat("with --all-users, anyone who reaches ", address,
                     " could capture other people's jobs: give --token-file or --tls-client-ca"));
  }
  if (IsLoopback(listener.address)) return absl::OkStatus();
  const bool has_tls = !listener.certificate.empty();
  if (!has_tls && !listener.door.token.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat(address, " is not a loopback address, and clients never send a token in ",
                     "clear: give --tls-cert and --tls-key, or --insecure and no token"));
  }
  if (flags.insecure || (has_tls && listener.has_credentials())) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      address, " is not a loopback address: give ", has_tls ? "" : "--tls-cert and --tls-key with ",
      "--token-file or --tls-client-ca, or --insecure to serve anyone who can reach it"));
}

}  // namespace

bool MatchesSecret(absl::string_view offered, absl::string_view secret) {
  return CRYPTO_memcmp(Sha256(offered).data(), Sha256(secret).data(), SHA256_DIGEST_LENGTH) == 0;
}

absl::Status Door::Check(absl::string_view authorization) const {
  RETURN_IF_ERROR(refusal);
  if (token.empty()) return absl::OkStatus();
  if (!absl::ConsumePrefix(&authorization, kTokenPrefix)) {
    return absl::UnauthenticatedError(
        "this daemon asks for a token: give --token-file or set PLANETRACE_TOKEN");
  }
  if (MatchesSecret(authorization, token)) return absl::OkStatus();
  return absl::UnauthenticatedError("the token is wrong: use the one that this daemon was given");
}

absl::StatusOr<TcpListener> PlanTcpListener(const Address& address, const DaemonFlags& flags) {
  TcpListener listener{.address = address};
  RETURN_IF_ERROR(Resolve(listener.address).status());
  ASSIGN_OR_RETURN(listener.door.token, LoadToken(flags.token_file));
  ASSIGN_OR_RETURN(listener.certificate, LoadPem(flags.tls_cert));
  ASSIGN_OR_RETURN(listener.key, LoadPem(flags.tls_key));
  ASSIGN_OR_RETURN(listener.client_ca, LoadPem(flags.tls_client_ca));
  RETURN_IF_ERROR(CheckExposure(listener, flags));
  listener.asks_kernel = !listener.has_credentials() && IsLoopback(address);
  if (!listener.has_credentials() && !flags.sidecar) listener.door.only_uid = geteuid();
  return listener;
}

Door DoorForUser(uid_t uid) {
  Door door{.description = absl::StrCat("uid ", uid)};
  door.is_owner = uid == 0 || uid == geteuid();
  if (!door.is_owner) door.only_uid = uid;
  return door;
}

MetricsServer::Identify MetricsAccess(const Address& address, std::string token) {
  return [is_loopback = IsLoopback(address), door = Door{.token = std::move(token)}](
             int connection, absl::string_view authorization) -> absl::StatusOr<Caller> {
    if (!is_loopback || (!door.token.empty() && door.Check(authorization).ok())) return Caller{};
    ASSIGN_OR_RETURN(const uid_t uid, UserOfPeer(connection));
    return Caller{.only_uid = DoorForUser(uid).only_uid};
  };
}

}  // namespace planetrace
