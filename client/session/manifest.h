// session.json.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/base/pending_files.h"
#include "proto/session.pb.h"

namespace planetrace {

inline constexpr char kManifestName[] = "session.json";

absl::StatusOr<v1::Manifest> ReadManifest(const std::filesystem::path& folder);

// A session being written.
class SessionFolder {
 public:
  // Refuses a path that holds anything already.
  static absl::StatusOr<SessionFolder> Create(const std::filesystem::path& path);
  // The same, for a session that is of no use unless it is whole: what this makes is `pending`.
  static absl::StatusOr<SessionFolder> Create(const std::filesystem::path& path,
                                              PendingFiles& pending);
  static absl::Status CheckFree(const std::filesystem::path& path);
  static SessionFolder Reopen(const std::filesystem::path& path) { return SessionFolder(path); }

  static std::string StreamName(size_t host_index);

  // Holds back disk space, so that a disk that the streams fill still takes the last manifest.
  absl::Status ReserveSpace(size_t hosts);
  absl::Status Save(v1::Manifest manifest);
  // Saves into the space that was held back.
  absl::Status Finish(v1::Manifest manifest);
  // Removes what was written, for a capture that never began.
  void Discard();

  const std::filesystem::path& path() const { return path_; }

 private:
  explicit SessionFolder(std::filesystem::path path) : path_(std::move(path)) {}
  std::filesystem::path path_;
  std::vector<std::filesystem::path> created_;  // The outermost first.
};

// kExitComplete, kExitPartial, or kExitFailed when no host gave anything.
int ExitCodeOf(const v1::Manifest& manifest);

}  // namespace planetrace
