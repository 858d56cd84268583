#include "client/discovery/target.h"

#include <sys/stat.h>

#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "proto/base/address.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

std::string ClientSocketIn(const std::string& folder) {
  std::error_code ignored;
  return std::filesystem::absolute(folder, ignored) / kClientSocketName;
}

std::string DefaultRuntimeDir() {
  std::string own = UserRuntimeDir();
  struct stat info {};
  // Anyone can create a folder of that name under /tmp, so it is trusted only if it is this user's.
  if (lstat(own.c_str(), &info) == 0 && info.st_uid != geteuid()) return kSystemRuntimeDir;
  if (!IsListening(ClientSocketIn(own)) && IsListening(ClientSocketIn(kSystemRuntimeDir))) {
    return kSystemRuntimeDir;
  }
  return own;
}

class BlockedTunnel final : public Tunnel {
 public:
  explicit BlockedTunnel(const std::string& why) : why_(absl::FailedPreconditionError(why)) {}
  absl::StatusOr<std::string> Open() override { return why_; }
  absl::Status last_error() const override { return why_; }
  bool is_private() const override { return false; }

 private:
  const absl::Status why_;
};

}  // namespace

std::shared_ptr<Tunnel> NewBlockedTunnel(const std::string& why) {
  return std::make_shared<BlockedTunnel>(why);
}

bool IsListening(const std::string& socket_path) {
  const absl::StatusOr<SocketAddress> address = SocketAddress::OfUnixPath(socket_path);
  const UniqueFd fd(socket(AF_UNIX, SOCK_STREAM, 0));
  return address.ok() && connect(fd.get(), address->get(), address->size) == 0;
}

bool IsUnixAddress(absl::string_view address) { return absl::StartsWith(address, "unix:/"); }

std::string FallbackName(const Target& target) {
  if (!target.name.empty()) return target.name;
  if (IsUnixAddress(target.address)) return "localhost";
  const std::string dialled = target.address.substr(target.address.find('@') + 1);  // No TLS name.
  return std::string(absl::StripSuffix(dialled, absl::StrCat(":", kDefaultPort)));
}

Target LocalTarget() {
  const std::string named = Environment(kRuntimeDirVariable);
  return {.address = kUnixScheme + ClientSocketIn(named.empty() ? DefaultRuntimeDir() : named)};
}

}  // namespace planetrace
