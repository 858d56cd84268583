#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace planetrace {

inline constexpr char kUnixScheme[] = "unix:";
inline constexpr char kXlaScheme[] = "xla://";  // A job's own profiler server, and no daemon.

// Gives a daemon that cannot be dialled directly an address on this machine.
class Tunnel {
 public:
  virtual ~Tunnel() = default;

  // "unix:PATH" or "127.0.0.1:PORT". Called before every attempt to connect, from any thread.
  virtual absl::StatusOr<std::string> Open() = 0;
  // Why the last connection through it failed, if it knows.
  virtual absl::Status last_error() const = 0;
  // Whether the whole way is encrypted or loopback, so that a token may take it without TLS.
  virtual bool is_private() const = 0;
};

// One daemon to talk to.
struct Target {
  std::string address;   // "HOST:PORT" or "unix:PATH", as session.json records it.
  std::string tls_name;  // The name in its certificate, if that is not HOST.
  std::shared_ptr<Tunnel> tunnel;
  std::string name;   // What to call the host, whatever its daemon says.
  std::string token;  // The daemon's token, for when the user gives none.

  // Set for a pod on its node's network, where the port may belong to another pod's daemon.
  std::string pod;                  // "NAMESPACE/NAME".
  std::vector<Target> spare_ports;  // Where its own daemon is in that case.
  bool is_named_after_pod = false;  // Its own daemon has the pod's name as its --name.
  // The port, if its own daemon has --pod and so takes a proof in place of the token
  // (proto/base/pod_proof.h). The pod's manifest tells that, and never whoever holds the port.
  int proof_port = 0;
};

// For a host that cannot be captured. It fails with the reason, which becomes that host's.
std::shared_ptr<Tunnel> NewBlockedTunnel(const std::string& why);

// True for "unix:/PATH". "unix:7431" is a port of a host named unix.
bool IsUnixAddress(absl::string_view address);

bool IsListening(const std::string& socket_path);

// What to call a host whose daemon has not said its name.
std::string FallbackName(const Target& target);

// The daemon of this machine: in $PLANETRACE_RUNTIME_DIR, else this user's, else the system's.
Target LocalTarget();

}  // namespace planetrace
