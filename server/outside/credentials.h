// Whose rights the daemon uses to read a process from outside. It takes them on for the time of the
// reading, so the kernel decides what may be read, just as if that user had tried it.
#pragma once

#include <linux/capability.h>
#include <sys/types.h>

#include <compare>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"

namespace planetrace {

struct Credentials {
  static constexpr uint64_t kAllCapabilities = ~uint64_t{0};

  auto operator<=>(const Credentials&) const =
      default;  // NOLINT(modernize-use-nullptr): there is no 0.

  uid_t uid = 0;
  std::optional<gid_t> gid;  // Empty if the kernel has told only the user.
  // Those of the daemon's capabilities that may be used, as bits.
  uint64_t capabilities = 0;
  std::vector<gid_t> groups;  // They matter only for opening the process's libraries.
};

// Fills in the groups, and the gid if that is unknown, as a login would. It may ask a directory
// service, and so take long.
Credentials WithLoginGroups(Credentials credentials);

// Gives the calling thread, and no other, those credentials for as long as it lives. The thread
// must start no other thread meanwhile, since that would keep them.
//
// Root and the daemon's own user keep the daemon's ids, since they control the daemon anyway.
class ScopedCredentials {
 public:
  explicit ScopedCredentials(const Credentials& credentials);
  ScopedCredentials(const ScopedCredentials&) = delete;
  ScopedCredentials& operator=(const ScopedCredentials&) = delete;
  ~ScopedCredentials();

  // Unless it is OK, the thread may still have the daemon's rights, and must read nothing.
  const absl::Status& status() const { return status_; }

 private:
  bool SwitchUser(const Credentials& credentials);
  bool LimitCapabilities(uint64_t allowed);

  const uid_t own_uid_;
  const gid_t own_gid_;
  std::vector<gid_t> own_groups_;
  __user_cap_data_struct own_capabilities_[_LINUX_CAPABILITY_U32S_3] = {};
  bool has_changed_groups_ = false;
  bool has_changed_capabilities_ = false;
  absl::Status status_;
};

}  // namespace planetrace
