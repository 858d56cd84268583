#include "server/outside/mapped_files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "absl/strings/str_cat.h"

namespace planetrace {
namespace {

// The job chooses what a path leads to, and merely opening a device or a FIFO may have effects. So
// the file is looked at first, through a descriptor that opens nothing.
UniqueFd OpenIfItHasInode(int folder_fd, const std::string& path, uint64_t inode) {
  const UniqueFd handle(openat(folder_fd, path.c_str(), O_PATH | O_CLOEXEC));
  struct stat info {};
  if (fstat(handle.get(), &info) != 0 || !S_ISREG(info.st_mode) || info.st_ino != inode) return {};
  return UniqueFd(open(absl::StrCat("/proc/self/fd/", handle.get()).c_str(), O_RDONLY | O_CLOEXEC));
}

}  // namespace

OpenMappedFile OpenerOfMappedFiles(ProcessKey key, const Credentials& credentials) {
  return [key, credentials](const MappedFile& file) -> UniqueFd {
    const ScopedCredentials as_caller(credentials);
    if (!as_caller.status().ok()) return {};
    const absl::StatusOr<OpenProcess> process = OpenProcess::Open(key);
    if (!process.ok()) return {};
    const abi::Mapping& mapping = file.mapping;
    for (const std::string& path :
         {absl::StrCat("map_files/", absl::Hex(mapping.start), "-", absl::Hex(mapping.end)),
          "root" + file.path, std::string("exe")}) {
      UniqueFd opened = OpenIfItHasInode(process->folder_fd(), path, mapping.inode);
      if (opened.valid()) return opened;
    }
    return {};
  };
}

}  // namespace planetrace
