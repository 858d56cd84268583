#pragma once

#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "proto/base/pending_files.h"

namespace planetrace {

class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(other.Release()) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd() {
    if (fd_ >= 0) close(fd_);
  }

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

// An open file whose errors name it.
class File {
 public:
  File() = default;

  // `flags` and `mode` are open(2)'s.
  static absl::StatusOr<File> Open(const std::filesystem::path& path, int flags, int mode = 0666);
  // A file in `folder` that has no name, so that it goes however the program ends.
  static absl::StatusOr<File> Scratch(const std::filesystem::path& folder);

  // Adds to the end. After a failure the file is as it was.
  absl::Status Append(absl::string_view data);
  absl::Status WriteAt(uint64_t offset, absl::string_view data);
  // Fails if the file ends before `size` bytes.
  absl::Status ReadAt(uint64_t offset, size_t size, char* data) const;
  absl::StatusOr<std::string> ReadAt(uint64_t offset, size_t size) const;
  absl::Status Truncate(uint64_t size);
  absl::Status Sync();

  bool is_open() const { return fd_.valid(); }
  int fd() const { return fd_.get(); }
  uint64_t size() const { return size_; }
  const std::filesystem::path& path() const { return path_; }

 private:
  UniqueFd fd_;
  std::filesystem::path path_;
  uint64_t size_ = 0;
};

// Reads a whole file, or a pipe, and refuses one longer than `max_bytes`.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, size_t max_bytes);

// Readers see the old content or the new, never a mix. Without a `mode`, a file that is replaced
// hands on who may read it.
absl::Status ReplaceFile(const std::filesystem::path& path, absl::string_view content,
                         std::optional<int> mode = std::nullopt);

// Refuses an address such as gs://bucket/logs, which would pass for a folder named "gs:".
absl::Status CheckLocalPath(absl::string_view path);

absl::Status CreateFolders(const std::filesystem::path& path);
// Those that CreateFolders would make, the outermost first.
std::vector<std::filesystem::path> MissingFolders(const std::filesystem::path& path);

// A private folder under the temporary directory, removed with all it holds, as PendingFiles are.
class TemporaryFolder {
 public:
  static absl::StatusOr<TemporaryFolder> Create(const std::filesystem::path& parent = "");

  const std::filesystem::path& path() const { return path_; }

 private:
  TemporaryFolder() = default;
  PendingFiles pending_;
  std::filesystem::path path_;
};

// Thousands of processes or hosts need more descriptors than the usual soft limit.
void RaiseDescriptorLimit();

}  // namespace planetrace
