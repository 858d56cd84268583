#include "proto/base/protection.h"

#include <sys/stat.h>
#include <sys/xattr.h>

#include "proto/base/status.h"

namespace planetrace {
namespace {

// Also takes away an ACL that the draft has inherited from its folder.
bool CopyAcl([[maybe_unused]] const std::filesystem::path& original, [[maybe_unused]] int draft) {
#ifdef __linux__
  constexpr char kAcl[] = "system.posix_acl_access";
  std::string acl(1 << 16, '\0');  // The kernel's limit for an attribute.
  const ssize_t size = getxattr(original.c_str(), kAcl, acl.data(), acl.size());
  if (size >= 0) return fsetxattr(draft, kAcl, acl.data(), size, 0) == 0;
  if (errno != ENODATA && errno != ENOTSUP) return false;
  return fremovexattr(draft, kAcl) == 0 || errno == ENODATA || errno == ENOTSUP;
#else
  return true;
#endif
}

}  // namespace

absl::Status CopyProtection(const std::filesystem::path& original, const File& draft) {
  struct stat info {};
  if (stat(original.c_str(), &info) != 0) return ErrnoError("cannot open " + original.string());
  // Only root may give a file away, but others may choose among their own groups.
  const bool has_group = fchown(draft.fd(), info.st_uid, info.st_gid) == 0 ||
                         fchown(draft.fd(), static_cast<uid_t>(-1), info.st_gid) == 0;
  const mode_t kept = has_group && CopyAcl(original, draft.fd()) ? ACCESSPERMS : S_IRWXU;
  // A file system that has no modes may refuse this, and then had none to keep.
  fchmod(draft.fd(), info.st_mode & kept);
  return absl::OkStatus();
}

}  // namespace planetrace
