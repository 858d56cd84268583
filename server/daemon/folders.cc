#include "server/daemon/folders.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "proto/base/status.h"
#include "server/log.h"

namespace planetrace {
namespace {

namespace fs = std::filesystem;

// A folder that exists keeps its mode.
absl::Status MakeFolder(const fs::path& path, mode_t mode) {
  RETURN_IF_ERROR(CheckLocalPath(path.string()));
  RETURN_IF_ERROR(CreateFolders((path.has_filename() ? path : path.parent_path()).parent_path()));
  // chmod, since the umask must not shut other users' jobs out.
  const bool ok = mkdir(path.c_str(), mode) == 0 ? chmod(path.c_str(), mode) == 0 : errno == EEXIST;
  return ok ? absl::OkStatus() : ErrnoError("cannot create " + path.string());
}

// A default name can be foreseen, so someone else may have got there first.
absl::Status MakePrivateFolder(const fs::path& path, absl::string_view flag) {
  RETURN_IF_ERROR(MakeFolder(path, 0700));
  struct stat info {};
  if (lstat(path.c_str(), &info) != 0 || !S_ISDIR(info.st_mode) || info.st_uid != geteuid()) {
    return absl::PermissionDeniedError(absl::StrCat(
        path.string(), " belongs to another user or is no folder: remove it, or give ", flag));
  }
  return chmod(path.c_str(), 0700) == 0 ? absl::OkStatus()
                                        : ErrnoError("cannot protect " + path.string());
}

absl::StatusOr<fs::path> MakeRuntimeFolder(const DaemonFlags& flags) {
  fs::path path = flags.coordinator.runtime_dir;
  if (path.empty()) path = Environment(kRuntimeDirVariable);
  if (path.empty() && flags.all_users) path = kSystemRuntimeDir;
  if (path.empty()) {
    path = UserRuntimeDir();
    RETURN_IF_ERROR(MakePrivateFolder(path, "--runtime-dir"));
  } else {
    RETURN_IF_ERROR(MakeFolder(path, flags.all_users || flags.sidecar ? 0755 : 0700));
  }
  return path;
}

// A capture may wait for its client for longer than a cleaner leaves a file alone.
void FreshenStoredCaptures(const fs::path& spool) {
  std::error_code error;
  for (fs::directory_iterator entry(spool, error), end; entry != end; entry.increment(error)) {
    const fs::path& path = entry->path();
    struct stat info {};
    if ((path.extension() == ".chunks" || path.extension() == ".report") &&
        lstat(path.c_str(), &info) == 0) {
      KeepFresh(path, info);
    }
  }
}

}  // namespace

absl::StatusOr<DaemonFolders> DaemonFolders::Claim(const DaemonFlags& flags) {
  DaemonFolders folders;
  ASSIGN_OR_RETURN(const fs::path runtime, MakeRuntimeFolder(flags));
  // A file of its own: any user who can open the folder could lock the folder.
  folders.runtime_ = {.path = runtime,
                      .lock_path = runtime / "daemon.lock",
                      .flag = "--runtime-dir",
                      .owner = FolderOwner(runtime)};
  RETURN_IF_ERROR(Lock(folders.runtime_));
  fs::path spool = flags.coordinator.spool_dir;
  if (spool.empty()) {
    spool = runtime / "spool";
    RETURN_IF_ERROR(MakePrivateFolder(spool, "--spool-dir"));
  } else {
    RETURN_IF_ERROR(MakeFolder(spool, 0700));
  }
  folders.spool_ = {
      .path = spool, .lock_path = spool, .flag = "--spool-dir", .owner = FolderOwner(spool)};
  RETURN_IF_ERROR(Lock(folders.spool_));
  return folders;
}

absl::Status DaemonFolders::Lock(Folder& folder) {
  const int how =
      folder.lock_path == folder.path ? O_RDONLY | O_DIRECTORY : O_RDWR | O_CREAT | O_NOFOLLOW;
  UniqueFd lock(open(folder.lock_path.c_str(), how | O_CLOEXEC, 0600));
  struct stat info {};
  if (lock.valid() && flock(lock.get(), LOCK_EX | LOCK_NB) == 0 &&
      stat(folder.path.c_str(), &info) == 0) {
    folder.lock = std::move(lock);
    // A folder that is made again has the daemon's user and group. So nobody else needs to write in
    // it, and if it had another group, the new one gets no more than everyone had.
    const mode_t others = info.st_mode & (S_IROTH | S_IXOTH);
    const mode_t group =
        info.st_gid == getegid() ? info.st_mode & (S_IRGRP | S_IXGRP) : others << 3;
    folder.mode = S_IRWXU | group | others;
    return absl::OkStatus();
  }
  if (errno != EWOULDBLOCK) return ErrnoError("cannot lock " + folder.lock_path.string());
  return absl::AlreadyExistsError(
      absl::StrCat("another planetraced is using ", folder.path.string(),
                   ": use that one, or give this one its own ", folder.flag));
}

absl::Status DaemonFolders::Restore(Folder& folder) {
  struct stat info {};
  if (fstat(folder.lock.get(), &info) == 0 && KeepFresh(folder.lock_path, info)) {
    if (stat(folder.path.c_str(), &info) == 0) KeepFresh(folder.path, info);
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(MakeFolder(folder.path, folder.mode));
  RETURN_IF_ERROR(folder.owner.Check());
  RETURN_IF_ERROR(Lock(folder));
  Log(Severity::kWarning, "restored", {{"path", folder.lock_path}});
  return absl::OkStatus();
}

void DaemonFolders::Restore() {
  absl::Status status = Restore(runtime_);
  if (status.ok()) status = Restore(spool_);
  if (status.ok()) {
    if (upkeeps_++ % (absl::Minutes(1) / kUpkeepPeriod) == 0) FreshenStoredCaptures(spool_.path);
    return;
  }
  static LogLimiter limiter(absl::Minutes(1));
  if (limiter.IsDue()) Log(Severity::kError, "cannot restore", {{"why", MessageOf(status)}});
}

}  // namespace planetrace
