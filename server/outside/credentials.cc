#include "server/outside/credentials.h"

#include <grp.h>
#include <pwd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <string>

#include "absl/strings/str_cat.h"
#include "server/log.h"

namespace planetrace {
namespace {

// This file makes the system calls itself, since libc's wrappers apply a change to every thread.
//
// Only the effective ids change. The real and saved ones stay the daemon's, so the thread can
// change back, and the user can neither signal nor trace it.
constexpr long kUnchangedId = -1;
constexpr gid_t kNoGroup = 65534;

bool SetEffectiveUid(uid_t uid) {
  return syscall(SYS_setresuid, kUnchangedId, uid, kUnchangedId) == 0;
}

bool SetEffectiveGid(gid_t gid) {
  return syscall(SYS_setresgid, kUnchangedId, gid, kUnchangedId) == 0;
}

bool SetGroups(const std::vector<gid_t>& groups) {
  return syscall(SYS_setgroups, groups.size(), groups.data()) == 0;
}

// `call` is SYS_capget or SYS_capset.
bool TransferCapabilities(long call, __user_cap_data_struct* sets) {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  return syscall(call, &header, sets) == 0;
}

bool IsAnotherUser(uid_t uid) { return uid != 0 && uid != geteuid(); }

}  // namespace

Credentials WithLoginGroups(Credentials credentials) {
  if (!IsAnotherUser(credentials.uid)) return credentials;
  std::string texts(1 << 16, '\0');
  passwd entry{};
  passwd* found = nullptr;
  getpwuid_r(credentials.uid, &entry, texts.data(), texts.size(), &found);
  if (found == nullptr) return credentials;
  if (!credentials.gid) credentials.gid = entry.pw_gid;
  std::vector<gid_t> groups(NGROUPS_MAX);
  int count = NGROUPS_MAX;
  if (getgrouplist(entry.pw_name, *credentials.gid, groups.data(), &count) >= 0) {
    credentials.groups.assign(groups.begin(), groups.begin() + count);
  }
  return credentials;
}

ScopedCredentials::ScopedCredentials(const Credentials& credentials)
    : own_uid_(geteuid()), own_gid_(getegid()) {
  const bool is_done = TransferCapabilities(SYS_capget, own_capabilities_) &&
                       (!IsAnotherUser(credentials.uid) || SwitchUser(credentials)) &&
                       LimitCapabilities(credentials.capabilities);
  if (is_done) return;
  status_ = absl::PermissionDeniedError(absl::StrCat(
      "the daemon may not take on the rights of uid ", credentials.uid,
      ": run `planetrace stacks --pid N --no-daemon` yourself on that host, or give the daemon "
      "CAP_SETUID, CAP_SETGID and their system calls, as the systemd drop-in read-processes.conf "
      "does"));
}

bool ScopedCredentials::SwitchUser(const Credentials& credentials) {
  own_groups_.resize(std::max(getgroups(0, nullptr), 0));
  if (getgroups(static_cast<int>(own_groups_.size()), own_groups_.data()) < 0) return false;
  has_changed_groups_ = SetGroups(credentials.groups);
  return has_changed_groups_ && SetEffectiveGid(credentials.gid.value_or(kNoGroup)) &&
         SetEffectiveUid(credentials.uid);
}

// Leaving uid 0 clears the effective capabilities, but a daemon that is not root keeps its own.
bool ScopedCredentials::LimitCapabilities(uint64_t allowed) {
  __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {};
  if (!TransferCapabilities(SYS_capget, sets)) return false;
  const uint64_t effective = sets[0].effective | uint64_t{sets[1].effective} << 32;
  if ((effective & ~allowed) == 0) return true;
  sets[0].effective &= static_cast<uint32_t>(allowed);
  sets[1].effective &= static_cast<uint32_t>(allowed >> 32);
  has_changed_capabilities_ = TransferCapabilities(SYS_capset, sets);
  return has_changed_capabilities_;
}

ScopedCredentials::~ScopedCredentials() {
  const bool is_restored =
      (geteuid() == own_uid_ || SetEffectiveUid(own_uid_)) &&
      (!has_changed_capabilities_ || TransferCapabilities(SYS_capset, own_capabilities_)) &&
      (!has_changed_groups_ || (SetEffectiveGid(own_gid_) && SetGroups(own_groups_)));
  if (is_restored) return;
  // The thread would go on to serve other callers with this one's rights.
  Log(Severity::kError, "cannot take back the daemon's own credentials");
  abort();
}

}  // namespace planetrace
