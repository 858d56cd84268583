#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "proto/base/address.h"
#include "proto/base/contract.h"
#include "server/capture/coordinator.h"

namespace planetrace {

struct DaemonFlags {
  CoordinatorOptions coordinator;  // An empty name or folder stands for its default.
  std::optional<Address> listen;
  std::optional<Address> peer_listen;
  std::optional<Address> tensorflow_listen;
  uint64_t tensorflow_max_reply_bytes = 64 << 20;
  std::optional<Address> metrics_listen;
  std::vector<Network> relay_networks;
  std::vector<int> relay_ports;
  std::string token_file;
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  bool insecure = false;
  bool read_any_process = false;
  bool all_users = false;
  bool sidecar = false;
  bool exit_with_stdin = false;
};

// The flags, or how to exit now that help, the version or an error has been printed.
std::variant<DaemonFlags, ExitCode> ParseDaemonFlags(int argc, char** argv);

}  // namespace planetrace
