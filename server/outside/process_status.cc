#include "server/outside/process_status.h"

#include "absl/strings/str_cat.h"
#include "re2/re2.h"
#include "server/counters/kernel_files.h"

namespace planetrace {

Credentials ProcessStatus::AsCredentials() const {
  return {.uid = uid.effective,
          .gid = gid.effective,
          .capabilities =
              uid.effective == 0 && !is_root_in_other_user_namespace ? effective_capabilities : 0};
}

// The process chooses its name, but the kernel escapes the newlines in that.
std::optional<ProcessStatus> ParseProcessStatus(absl::string_view text) {
  static const LazyRE2 kIds = {R"(\nUid:\t(\d+)\t(\d+)\t(\d+).*\nGid:\t(\d+)\t(\d+)\t(\d+))"};
  static const LazyRE2 kCapabilities = {R"(\nCapPrm:\t(\w+)\nCapEff:\t(\w+))"};
  static const LazyRE2 kSeveralPids = {R"(\nNSpid:\t\d+\t\d)"};
  const re2::StringPiece piece(text.data(), text.size());
  ProcessStatus status;
  status.is_in_inner_pid_namespace = RE2::PartialMatch(piece, *kSeveralPids);
  const bool is_whole =
      RE2::PartialMatch(piece, *kIds, &status.uid.real, &status.uid.effective, &status.uid.saved,
                        &status.gid.real, &status.gid.effective, &status.gid.saved) &&
      RE2::PartialMatch(piece, *kCapabilities, RE2::Hex(&status.permitted_capabilities),
                        RE2::Hex(&status.effective_capabilities));
  return is_whole ? std::optional(status) : std::nullopt;
}

std::optional<ProcessStatus> ReadProcessStatus(const std::filesystem::path& folder) {
  std::optional<ProcessStatus> status = ParseProcessStatus(KernelText(folder / "status"));
  // Unlike ns/user, this file may be read by anyone.
  if (status && status->uid.effective == 0) {
    status->is_root_in_other_user_namespace =
        KernelText(folder / "uid_map") != KernelText("/proc/self/uid_map");
  }
  return status;
}

std::filesystem::path ProcFolderOf(pid_t pid) { return absl::StrCat("/proc/", pid); }

}  // namespace planetrace
