#include "proto/base/file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <cstdlib>

#include "absl/strings/ascii.h"
#include "proto/base/contract.h"
#include "proto/base/protection.h"
#include "proto/base/status.h"
#include "proto/base/units.h"
#include "re2/re2.h"

namespace planetrace {

absl::StatusOr<File> File::Open(const std::filesystem::path& path, int flags, int mode) {
  File file;
  file.path_ = path;
  file.fd_ = UniqueFd(open(path.c_str(), flags | O_CLOEXEC, mode));
  struct stat info {};
  if (!file.is_open() || fstat(file.fd(), &info) != 0) {
    return ErrnoError("cannot open " + path.string());
  }
  if (S_ISDIR(info.st_mode)) return ErrnoError("cannot open " + path.string(), EISDIR);
  file.size_ = info.st_size;
  return file;
}

absl::StatusOr<File> File::Scratch(const std::filesystem::path& folder) {
  std::string name = (folder / ".planetrace-XXXXXX").string();
  File file;
  PendingFiles pending;  // It unlinks the file on return.
  RETURN_IF_ERROR(pending
                      .Add([&]() -> absl::StatusOr<std::filesystem::path> {
                        file.fd_ = UniqueFd(mkostemp(name.data(), O_CLOEXEC));
                        if (file.is_open()) return name;
                        return ErrnoError("cannot create a scratch file in " + folder.string());
                      })
                      .status());
  file.path_ = name;
  return file;
}

absl::Status File::Append(absl::string_view data) {
  const uint64_t before = size_;
  absl::Status status = WriteAt(before, data);
  if (!status.ok()) Truncate(before).IgnoreError();
  return status;
}

absl::Status File::WriteAt(uint64_t offset, absl::string_view data) {
  while (!data.empty()) {
    const ssize_t written = pwrite(fd(), data.data(), data.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return ErrnoError("cannot write " + path_.string());
    data.remove_prefix(written);
    offset += written;
  }
  size_ = std::max(size_, offset);
  return absl::OkStatus();
}

absl::Status File::ReadAt(uint64_t offset, size_t size, char* data) const {
  for (size_t done = 0; done < size;) {
    const ssize_t count = pread(fd(), data + done, size - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return ErrnoError("cannot read " + path_.string());
    if (count == 0) return absl::DataLossError(path_.string() + " ends too early");
    done += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> File::ReadAt(uint64_t offset, size_t size) const {
  std::string data(size, '\0');
  RETURN_IF_ERROR(ReadAt(offset, size, data.data()));
  return data;
}

absl::Status File::Truncate(uint64_t size) {
  if (ftruncate(fd(), static_cast<off_t>(size)) != 0) {
    return ErrnoError("cannot resize " + path_.string());
  }
  size_ = size;
  return absl::OkStatus();
}

absl::Status File::Sync() {
  return fsync(fd()) == 0 ? absl::OkStatus() : ErrnoError("cannot write " + path_.string());
}

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, size_t max_bytes) {
  ASSIGN_OR_RETURN(const File file, File::Open(path, O_RDONLY));
  std::string content;
  char block[1 << 14];
  while (file.size() <= max_bytes && content.size() <= max_bytes) {
    const ssize_t count = read(file.fd(), block, sizeof block);
    if (count == 0) return content;
    if (count > 0) content.append(block, count);
    if (count < 0 && errno != EINTR) return ErrnoError("cannot read " + path.string());
  }
  return absl::OutOfRangeError(
      absl::StrCat(path.string(), " is larger than the limit of ", FormatBytes(max_bytes)));
}

absl::Status ReplaceFile(const std::filesystem::path& path, absl::string_view content,
                         std::optional<int> mode) {
  const std::string draft = path.string() + ".new";
  unlink(draft.c_str());  // A writer that was killed may have left it, with any mode.
  const bool inherits = !mode && access(path.c_str(), F_OK) == 0;
  PendingFiles pending;
  ASSIGN_OR_RETURN(File file, pending.CreateFile(draft, inherits ? 0600 : mode.value_or(0666)));
  if (inherits) RETURN_IF_ERROR(CopyProtection(path, file));
  RETURN_IF_ERROR(file.Append(content));
  return pending.KeepAfter([&] {
    return rename(draft.c_str(), path.c_str()) == 0 ? absl::OkStatus()
                                                    : ErrnoError("cannot write " + path.string());
  });
}

absl::Status CheckLocalPath(absl::string_view path) {
  static const LazyRE2 kAddress = {R"(^([[:alpha:]][[:alnum:]+.-]+)://)"};
  // Python's pathlib, for one, folds the two slashes into one.
  static const LazyRE2 kFolded = {
      R"((?i)^(gs|gcs|s3[an]?|hdfs|az|abfss?|wasbs?|oss|https?|file):/)"};
  const std::string text(path);
  std::string scheme;
  if (!RE2::PartialMatch(text, *kAddress, &scheme) && !RE2::PartialMatch(text, *kFolded, &scheme)) {
    return absl::OkStatus();
  }
  absl::AsciiStrToLower(&scheme);
  std::string cure = "use a local path and copy it, or mount that storage";
  if (scheme == "file") cure = "give the path alone";
  if (scheme == "gs") cure = "use a local path and `gcloud storage cp -r`, or mount the bucket";
  if (scheme == "s3") cure = "use a local path and `aws s3 cp --recursive`, or mount the bucket";
  return absl::InvalidArgumentError(
      absl::StrCat(path, " is an address, and only local files are read and written: ", cure));
}

absl::Status CreateFolders(const std::filesystem::path& path) {
  RETURN_IF_ERROR(CheckLocalPath(path.string()));
  std::error_code error;
  if (!path.empty()) std::filesystem::create_directories(path, error);
  return error ? ErrnoError("cannot create " + path.string(), error.value()) : absl::OkStatus();
}

std::vector<std::filesystem::path> MissingFolders(const std::filesystem::path& path) {
  std::vector<std::filesystem::path> missing;
  std::filesystem::path folder;
  for (const std::filesystem::path& part : path) {
    folder /= part;
    // "new/../old" is missing only as long as "new" is.
    if (access(folder.c_str(), F_OK) != 0 && access(folder.lexically_normal().c_str(), F_OK) != 0) {
      missing.push_back(folder);
    }
  }
  return missing;
}

absl::StatusOr<TemporaryFolder> TemporaryFolder::Create(const std::filesystem::path& parent) {
  std::filesystem::path base = parent.empty() ? Environment("TMPDIR") : parent.string();
  if (base.empty()) base = "/tmp";
  const auto create = [&]() -> absl::StatusOr<std::filesystem::path> {
    std::string name = (base / "planetrace.XXXXXX").string();
    if (mkdtemp(name.data()) != nullptr) return name;
    return ErrnoError("cannot create a folder in " + base.string());
  };
  TemporaryFolder folder;
  ASSIGN_OR_RETURN(folder.path_, folder.pending_.Add(create));
  return folder;
}

void RaiseDescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace planetrace
