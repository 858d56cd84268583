#include "server/counters/kernel_files.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/base/file.h"
#include "proto/base/process_stat.h"

namespace planetrace {
namespace {

std::vector<absl::string_view> WordsOf(absl::string_view text) {
  return absl::StrSplit(text, absl::ByAnyChar(" \t\n="), absl::SkipEmpty());
}

}  // namespace

KernelFile::KernelFile(const std::filesystem::path& path)
    : text_(KernelText(path)), words_(WordsOf(text_)) {}

KernelFile::KernelFile(absl::string_view text) : text_(text), words_(WordsOf(text_)) {}

std::optional<uint64_t> KernelFile::NumberAt(size_t index) const {
  uint64_t number = 0;
  if (index >= words_.size() || !absl::SimpleAtoi(words_[index], &number)) return std::nullopt;
  return number;
}

std::optional<uint64_t> KernelFile::NumberAfter(absl::string_view key) const {
  return NumberAt(std::find(words_.begin(), words_.end(), key) - words_.begin() + 1);
}

std::string KernelText(const std::filesystem::path& path) {
  return ReadFile(path, 1 << 20).value_or("");
}

std::vector<std::filesystem::path> EntriesOf(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> entries;
  std::error_code error;
  // A range-for would throw when the folder vanishes, as a process's does.
  for (std::filesystem::directory_iterator it(folder, error); !error && it != end(it);
       it.increment(error)) {
    entries.push_back(it->path());
  }
  return entries;
}

bool HasForeignPids(const std::filesystem::path& root) {
  std::error_code error;
  const std::filesystem::path self = std::filesystem::read_symlink(root / "proc/self", error);
  return !error && self != absl::StrCat(getpid());
}

bool IsProcessStopped(const std::filesystem::path& folder) {
  const std::optional<abi::ProcessStat> stat = ReadProcessStat(folder);
  return stat && (stat->state == 'T' || stat->state == 't');
}

uid_t OverflowUid() {
  constexpr uid_t kDefault = 65534;
  const KernelFile file(std::filesystem::path("/proc/sys/kernel/overflowuid"));
  return static_cast<uid_t>(file.NumberAt(0).value_or(kDefault));
}

std::vector<InfinibandPort> InfinibandPortsUnder(const std::filesystem::path& root) {
  std::vector<InfinibandPort> ports;
  for (const std::filesystem::path& adapter : EntriesOf(root / "sys/class/infiniband")) {
    for (const std::filesystem::path& port : EntriesOf(adapter / "ports")) {
      ports.push_back(
          {absl::StrCat(adapter.filename().string(), "/", port.filename().string()), port});
    }
  }
  return ports;
}

}  // namespace planetrace
