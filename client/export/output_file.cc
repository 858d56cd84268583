#include "client/export/output_file.h"

#include <fcntl.h>

#include "absl/strings/match.h"
#include "client/session/manifest.h"
#include "client/session/opened_inputs.h"
#include "proto/base/contract.h"
#include "proto/base/protection.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

namespace fs = std::filesystem;

// Opening such a name anew would empty a file that the shell has opened for appending.
std::optional<int> DescriptorNamedBy(const fs::path& path) {
  if (path == "-" || path == "/dev/stdout") return STDOUT_FILENO;
  if (path == "/dev/stderr") return STDERR_FILENO;
  int fd = 0;
  if (RE2::FullMatch(path.string(), R"(/(?:dev|proc/self)/fd/(\d+))", &fd)) return fd;
  return std::nullopt;
}

// The user's own link stays a link, and the file that it leads to is replaced or made.
fs::path BehindLinks(fs::path path) {
  constexpr int kMaxLinks = 40;
  std::error_code error;
  // A link that the kernel will not follow, such as another user's in /tmp, is left to it.
  if (!fs::status_known(fs::status(path, error))) return path;
  for (int i = 0; i < kMaxLinks && fs::is_symlink(path, error); ++i) {
    if (DescriptorNamedBy(path) || absl::StartsWith(path.string(), "/proc/")) break;
    path = path.parent_path() / fs::read_symlink(path, error);
  }
  return path;
}

// A pipe, a device or an open descriptor: written to, never replaced.
bool IsSpecial(const fs::path& path) {
  std::error_code ignored;
  const fs::file_status status = fs::symlink_status(path, ignored);
  return DescriptorNamedBy(path) || (fs::exists(status) && !fs::is_regular_file(status));
}

bool BelongsToSession(const fs::path& path) {
  std::error_code ignored;
  return (path.filename() == kManifestName || path.extension() == ".chunks") &&
         fs::exists(path.parent_path() / kManifestName, ignored);
}

}  // namespace

absl::StatusOr<File> OutputSet::CreateDraft(const fs::path& path) {
  // Renaming asks only for the folder's permission, but a read-only file is meant to stay.
  if (access(path.c_str(), W_OK) == 0) {
    last_replaced_ = path;
  } else if (errno != ENOENT) {
    return ErrnoError("cannot write " + path.string());
  }
  if (!path.has_filename()) return ErrnoError("cannot write " + path.string(), EISDIR);
  RETURN_IF_ERROR(pending_.CreateFolders(path.parent_path()));
  const fs::path name = path.parent_path() / absl::StrCat(".planetrace-", RandomId(), ".tmp");
  absl::StatusOr<File> draft = pending_.CreateFile(name, last_replaced_.empty() ? 0666 : 0600);
  if (!draft.ok()) {
    return absl::Status(draft.status().code(), absl::StrCat("cannot create ", path.string(), ": ",
                                                            draft.status().message()));
  }
  if (!last_replaced_.empty()) RETURN_IF_ERROR(CopyProtection(last_replaced_, *draft));
  renames_.emplace_back(name, path);
  return draft;
}

absl::Status OutputSet::Publish() {
  return pending_.KeepAfter([this] {
    for (const auto& [draft, path] : std::exchange(renames_, {})) {
      if (rename(draft.c_str(), path.c_str()) != 0) {
        return ErrnoError("cannot write " + path.string());
      }
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const fs::path& path,
                                                               bool always_gzip) {
  std::unique_ptr<OutputFile> output(new OutputFile);
  RETURN_IF_ERROR(output->Open(path, always_gzip, output->own_set_));
  return output;
}

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const fs::path& path,
                                                               OutputSet& set) {
  std::unique_ptr<OutputFile> output(new OutputFile);
  RETURN_IF_ERROR(output->Open(path, /*always_gzip=*/false, set));
  return output;
}

absl::Status OutputFile::Open(const fs::path& name, bool always_gzip, OutputSet& set) {
  RETURN_IF_ERROR(CheckLocalPath(name.string()));
  const fs::path path = BehindLinks(name);
  if (WasOpenedAsInput(path)) {
    return absl::InvalidArgumentError(name.string() + " is an input: give -o another name");
  }
  if (BelongsToSession(path)) {
    return absl::AlreadyExistsError(path.string() + " is part of a session: give -o another name");
  }
  const std::string label = name == "-" ? "standard output" : name.string();
  int fd = -1;
  if (const std::optional<int> named = DescriptorNamedBy(path)) {
    fd = fcntl(*named, F_DUPFD_CLOEXEC, 0);
  } else if (IsSpecial(path)) {
    fd = open(path.c_str(), O_WRONLY | O_TRUNC | O_CLOEXEC);
  } else {
    ASSIGN_OR_RETURN(const File draft, set.CreateDraft(path));
    fd = fcntl(draft.fd(), F_DUPFD_CLOEXEC, 0);
  }
  if (fd < 0) return ErrnoError("cannot write " + label);
  writer_.emplace(UniqueFd(fd), label, always_gzip || name.extension() == ".gz");
  return absl::OkStatus();
}

absl::Status OutputFile::Commit() {
  RETURN_IF_ERROR(writer_->Close());
  return own_set_.Publish();
}

bool IsStandardOutput(const fs::path& path) {
  return DescriptorNamedBy(BehindLinks(path)) == STDOUT_FILENO;
}

fs::path ScratchFolderFor(const fs::path& output) {
  const fs::path path = BehindLinks(output);
  if (!IsSpecial(path)) return path.has_parent_path() ? path.parent_path() : ".";
  const std::string folder = Environment("TMPDIR");
  return folder.empty() ? "/tmp" : folder;
}

}  // namespace planetrace
