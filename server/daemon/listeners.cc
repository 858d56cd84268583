#include "server/daemon/listeners.h"

#include "proto/base/secrets.h"
#include "proto/base/status.h"
#include "server/rpc/socket_owner.h"

namespace planetrace {
namespace {

absl::Status CheckExposure(const TcpListener& listener, const DaemonFlags& flags) {
  const std::string address = listener.address.ToString();
  if (flags.all_users && !listener.has_credentials()) {
    return absl::InvalidArgumentError(
        absl::StrCat("with --all-users, anyone who reaches ", address,
                     " could capture other people's jobs: give --token-file or --tls-client-ca"));
  }
  if (IsLoopback(listener.address)) return absl::OkStatus();
  const bool has_tls = !listener.certificate.empty();
  if (!has_tls && !listener.policy.token.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat(address, " is not a loopback address, and clients never send a token in ",
                     "clear: give --tls-cert and --tls-key, or --insecure and no token"));
  }
  if (flags.insecure || (has_tls && listener.has_credentials())) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      address, " is not a loopback address: give ", has_tls ? "" : "--tls-cert and --tls-key with ",
      "--token-file or --tls-client-ca, or --insecure to serve anyone who can reach it"));
}

// The kernel knows nothing of a remote caller, so it could only read with the daemon's own rights.
// A job with an agent has chosen to be seen, and so has a pod that shares its pid namespace with a
// sidecar. A user who hands out a token does so for their own processes. But root's rights reach
// every process on the host, and without credentials the caller could be anyone.
void PlanReadingFromOutside(const DaemonFlags& flags, TcpListener& listener) {
  if (flags.read_any_process || flags.sidecar) {
    listener.policy.reader = {.uid = geteuid(), .capabilities = Credentials::kAllCapabilities};
  } else if (listener.has_credentials() && geteuid() != 0) {
    listener.policy.reader = {.uid = geteuid()};
  } else {
    listener.policy.why_no_reader = absl::StrCat(
        "a daemon that ", listener.has_credentials() ? "runs as root" : "asks for no credentials",
        " lets remote callers reach only jobs that have an agent: ask on that host, or start "
        "planetraced with --read-any-process");
  }
}

}  // namespace

absl::StatusOr<TcpListener> PlanTcpListener(const Address& address, const DaemonFlags& flags) {
  TcpListener listener{.address = address};
  RETURN_IF_ERROR(Resolve(listener.address).status());
  const absl::StatusOr<std::string> token = LoadToken(flags.token_file);
  if (!token.ok() && flags.sidecar) {
    return absl::InvalidArgumentError(absl::StrCat(
        token.status().message(),
        "; this sidecar serves nobody until the pod's namespace has the token's Secret"));
  }
  ASSIGN_OR_RETURN(listener.policy.token, token);
  ASSIGN_OR_RETURN(listener.certificate, LoadPem(flags.tls_cert));
  ASSIGN_OR_RETURN(listener.key, LoadPem(flags.tls_key));
  ASSIGN_OR_RETURN(listener.client_ca, LoadPem(flags.tls_client_ca));
  listener.policy.pod = flags.coordinator.pod;
  RETURN_IF_ERROR(CheckExposure(listener, flags));
  listener.asks_kernel = !listener.has_credentials() && IsLoopback(address);
  if (!listener.has_credentials() && !flags.sidecar) listener.policy.only_uid = geteuid();
  PlanReadingFromOutside(flags, listener);
  return listener;
}

MetricsServer::Identify MetricsAccess(const Address& address, std::string token, bool is_insecure) {
  using Scraper = MetricsServer::Scraper;
  return [is_loopback = IsLoopback(address), is_insecure,
          policy = AccessPolicy{.token = std::move(token)}](
             int connection, absl::string_view authorization) -> absl::StatusOr<Scraper> {
    if (!policy.token.empty() && policy.Check(authorization).ok()) return Scraper{};
    if (!is_loopback) return Scraper{.sees_jobs = is_insecure};
    ASSIGN_OR_RETURN(const uid_t uid, UserOfPeer(connection));
    return Scraper{{.only_uid = PolicyForUser(uid).only_uid}};
  };
}

}  // namespace planetrace
