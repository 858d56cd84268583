#include "server/capture/container_view.h"

#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "server/counters/kernel_files.h"

namespace planetrace {
namespace {

// A path here has no slash at its end, so that of the root is empty.
struct Mount {
  absl::string_view device;
  std::string source;  // The folder of that device which is mounted.
  std::string target;
};

std::string PathInMountinfo(absl::string_view field) {
  std::string path;
  absl::CUnescape(absl::StripSuffix(field, "/"), &path);  // A space is \040.
  return path;
}

std::vector<Mount> ParseMounts(absl::string_view mountinfo) {
  std::vector<Mount> mounts;
  for (const absl::string_view line : absl::StrSplit(mountinfo, '\n')) {
    const std::vector<absl::string_view> fields = absl::StrSplit(line, ' ');
    if (fields.size() < 5) continue;
    mounts.push_back({fields[2], PathInMountinfo(fields[3]), PathInMountinfo(fields[4])});
  }
  return mounts;
}

bool IsAtOrUnder(absl::string_view path, absl::string_view folder) {
  return absl::ConsumePrefix(&path, folder) && (path.empty() || path[0] == '/');
}

// Of two on one target, the later covers the earlier.
const Mount* MountThatHolds(const std::vector<Mount>& mounts, absl::string_view path) {
  const Mount* innermost = nullptr;
  for (const Mount& mount : mounts) {
    if (!IsAtOrUnder(path, mount.target)) continue;
    if (innermost == nullptr || mount.target.size() >= innermost->target.size()) innermost = &mount;
  }
  return innermost;
}

}  // namespace

std::optional<uid_t> UidInside(absl::string_view uid_map, uid_t uid) {
  for (const absl::string_view line : absl::StrSplit(uid_map, '\n')) {
    const KernelFile range(line);
    const uint64_t first = range.NumberAt(1).value_or(0);
    if (uid >= first && uid - first < range.NumberAt(2).value_or(0)) {
      return static_cast<uid_t>(range.NumberAt(0).value_or(0) + (uid - first));
    }
  }
  return std::nullopt;
}

bool SeesFolder(absl::string_view their_mounts, absl::string_view own_mounts,
                absl::string_view folder) {
  const std::vector<Mount> own = ParseMounts(own_mounts);
  const std::vector<Mount> theirs = ParseMounts(their_mounts);
  const Mount* const home = MountThatHolds(own, folder);
  if (home == nullptr || theirs.empty()) return true;
  const std::string on_device = absl::StrCat(home->source, folder.substr(home->target.size()));
  for (const Mount& mount : theirs) {
    if (mount.device != home->device || !IsAtOrUnder(on_device, mount.source)) continue;
    const std::string path = mount.target + on_device.substr(mount.source.size());
    if (MountThatHolds(theirs, path) == &mount) return true;
  }
  return false;
}

}  // namespace planetrace
