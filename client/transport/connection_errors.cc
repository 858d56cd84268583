#include "client/transport/connection_errors.h"

#include <algorithm>
#include <cstring>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "client/discovery/target.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

bool IsOnThisMachine(const SocketAddress& address) {
  return address.family() == AF_UNIX || address.IsLoopback();
}

std::string ExplainSilence(const Endpoint& endpoint, bool has_connected) {
  const std::vector<SocketAddress>& addresses = endpoint.dialled.addresses;
  if (!has_connected && std::none_of(addresses.begin(), addresses.end(), IsOnThisMachine)) {
    return "the host is down, hung or behind a firewall";
  }
  return absl::StrCat(endpoint.kind == ServerKind::kDaemon ? "the daemon" : "the job",
                      " is hung, stopped or out of file descriptors",
                      endpoint.is_tunnelled ? ", or the tunnel to it has stalled" : "",
                      "; see its log");
}

std::string ExplainUnixFailure(const std::string& address, const ProbeResult& probe) {
  const std::string path = address.substr(strlen(kUnixScheme));
  if (probe.error == EACCES) return "this user may not open " + path;
  return absl::StrCat("cannot reach a daemon at ", path,
                      ": start planetraced, or set PLANETRACE_RUNTIME_DIR to its folder");
}

std::string ExplainTcpFailure(const Endpoint& endpoint, const ProbeResult& probe) {
  if (probe.error == ECONNREFUSED) {
    return "connection refused; is planetraced running there with --listen? On loopback, it is "
           "reached only from its own machine or by --selector: see the chart's daemon.listen";
  }
  if (probe.fault == ConnectionFault::kSystemError) {
    return std::generic_category().message(probe.error);
  }
  if (probe.fault == ConnectionFault::kWrongName) {
    return "its certificate is for another name; give that name with --tls-name";
  }
  if (probe.fault == ConnectionFault::kHandshakeFailed) {
    return "the TLS handshake failed; check --tls-ca, and that the daemon has --tls-cert";
  }
  if (endpoint.dialled.tls == nullptr) {
    return "it closed the connection; give --tls-ca if the daemon serves TLS, or else check that "
           "this is planetraced's port";
  }
  return "it closed the TLS connection; if the daemon has --tls-client-ca, give a --tls-cert and "
         "--tls-key signed by that CA";
}

std::string ExplainFailure(const Endpoint& endpoint, const ProbeResult& probe) {
  const std::string& address = endpoint.address;
  if (probe.fault == ConnectionFault::kNone) return "the connection to " + address + " broke";
  if (probe.fault == ConnectionFault::kNoAnswer) {
    return absl::StrCat("no answer from ", address, ": ",
                        ExplainSilence(endpoint, probe.has_connected));
  }
  if (IsUnixAddress(address)) return ExplainUnixFailure(address, probe);
  if (endpoint.kind == ServerKind::kXlaProfiler &&
      (probe.error == ECONNREFUSED || probe.fault == ConnectionFault::kClosed)) {
    return absl::StrCat("no profiler server answers at ", address,
                        ": the job must call jax.profiler.start_server with that port");
  }
  return absl::StrCat("cannot reach ", address, ": ", ExplainTcpFailure(endpoint, probe));
}

}  // namespace

absl::Status ConnectionError(const Endpoint& endpoint, const ProbeResult& probe) {
  if (probe.fault == ConnectionFault::kUnusableTlsFiles) {
    return absl::InvalidArgumentError(
        "cannot set up TLS: check --tls-ca, and that --tls-key has no passphrase and belongs to "
        "--tls-cert");
  }
  return absl::UnavailableError(ExplainFailure(endpoint, probe));
}

Task<absl::Status> TimeoutError(const Endpoint& endpoint, absl::Duration timeout) {
  bool has_connected = false;
  for (const SocketAddress& address : endpoint.dialled.addresses) {
    if (has_connected || IsOnThisMachine(address)) break;
    has_connected = co_await AcceptsConnections(address);
  }
  co_return absl::UnavailableError(
      absl::StrCat("no answer from ", endpoint.address, " within ",
                   FormatNanoseconds(absl::ToDoubleNanoseconds(timeout)), ": ",
                   ExplainSilence(endpoint, has_connected)));
}

absl::Status WrongServerError(const Endpoint& endpoint) {
  return absl::UnimplementedError(
      endpoint.address + (endpoint.kind == ServerKind::kDaemon
                              ? " is no planetraced, or speaks another protocol version"
                              : " is no XLA profiler server: for a planetraced, leave out xla://"));
}

}  // namespace planetrace
