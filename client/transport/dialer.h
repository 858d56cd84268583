#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/discovery/target.h"
#include "client/transport/host_link.h"

namespace planetrace {

struct DialOptions {
  std::string token_file;
  bool tls = false;  // Any of the next four implies it.
  std::string tls_ca;
  std::string tls_cert;
  std::string tls_key;
  std::string tls_name;
  std::string via;  // The daemon that relays to all others, or "local".
  bool via_no_tls = false;
};

struct LinkedHost {
  Target target;
  std::shared_ptr<HostLink> link;  // `watch` keeps its links through many captures.
};

// Makes links that share one set of credentials. A link connects when it is first used, and may
// outlive the dialer.
class Dialer {
 public:
  static absl::StatusOr<std::unique_ptr<Dialer>> Create(const DialOptions& options);
  virtual ~Dialer() = default;

  // The links share one budget for data that has arrived but is not yet written.
  virtual std::vector<LinkedHost> Dial(const std::vector<Target>& targets) = 0;

  // Every numeric address behind "NAME:PORT", as the relay sees them if there is one.
  virtual absl::StatusOr<std::vector<std::string>> ResolveAll(const std::string& name) = 0;
};

}  // namespace planetrace
