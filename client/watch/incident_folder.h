#pragma once

#include <filesystem>
#include <vector>

#include "client/session/manifest.h"
#include "client/watch/incident.h"

namespace planetrace {

// The folder in which `watch` keeps a session for each incident.
class IncidentFolder {
 public:
  // Makes it if it is missing, and fails if nothing can be written there.
  static absl::StatusOr<IncidentFolder> Open(const std::filesystem::path& path, uint64_t max_bytes);

  absl::StatusOr<SessionFolder> NewSession(const Incident& incident) const;
  // Writes incident.json into the incident's session, unless that has been removed.
  static absl::Status Describe(const Incident& incident);
  // Removes sessions until the rest fit the limit: slow steps before hangs and deaths, and of those
  // the oldest first. It spares `newest`, and whatever has no incident.json. Returns what it
  // removed.
  std::vector<std::filesystem::path> MakeRoom(const std::filesystem::path& newest) const;

 private:
  IncidentFolder(std::filesystem::path path, uint64_t max_bytes)
      : path_(std::move(path)), max_bytes_(max_bytes) {}

  std::filesystem::path path_;
  uint64_t max_bytes_;
};

}  // namespace planetrace
