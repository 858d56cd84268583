// Reading the small text files of /proc and /sys. What is missing or hidden reads as empty.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace planetrace {

// A file's words, as white space and equals signs divide them.
class KernelFile {
 public:
  explicit KernelFile(const std::filesystem::path& path);
  explicit KernelFile(absl::string_view text);
  KernelFile(const KernelFile&) = delete;
  KernelFile& operator=(const KernelFile&) = delete;

  std::optional<uint64_t> NumberAt(size_t index) const;
  // The number that follows the first `key`.
  std::optional<uint64_t> NumberAfter(absl::string_view key) const;

 private:
  const std::string text_;
  const std::vector<absl::string_view> words_;
};

std::string KernelText(const std::filesystem::path& path);
std::vector<std::filesystem::path> EntriesOf(const std::filesystem::path& folder);

// Whether `root`/proc was mounted in another pid namespace, so that its pids are not the daemon's.
bool HasForeignPids(const std::filesystem::path& root);

// Whether the process of a folder such as /proc/41 is stopped by a signal or a debugger.
bool IsProcessStopped(const std::filesystem::path& folder);

// The uid by which the kernel shows every user who has no number in the reader's user namespace.
uid_t OverflowUid();

struct InfinibandPort {
  std::string name;  // Like "mlx5_0/1".
  std::filesystem::path folder;
};

std::vector<InfinibandPort> InfinibandPortsUnder(const std::filesystem::path& root);

}  // namespace planetrace
