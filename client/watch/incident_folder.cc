#include "client/watch/incident_folder.h"

#include <unistd.h>

#include <tuple>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/base/file.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

constexpr char kIncidentFileName[] = "incident.json";

// Errors end the list, since the user may remove a session at any time.
std::vector<std::filesystem::directory_entry> EntriesOf(const std::filesystem::path& folder) {
  std::vector<std::filesystem::directory_entry> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; entry != end;
       entry.increment(error)) {
    entries.push_back(*entry);
  }
  return entries;
}

uint64_t BytesOfSession(const std::filesystem::path& folder) {
  uint64_t total = 0;
  for (const auto& entry : EntriesOf(folder)) {
    std::error_code error;
    if (const uint64_t bytes = entry.file_size(error); !error) total += bytes;
  }
  return total;
}

}  // namespace

absl::StatusOr<IncidentFolder> IncidentFolder::Open(const std::filesystem::path& path,
                                                    uint64_t max_bytes) {
  RETURN_IF_ERROR(CreateFolders(path));
  if (access((path / ".").c_str(), W_OK | X_OK) != 0) {
    return ErrnoError("cannot write into " + path.string());
  }
  return IncidentFolder(path, max_bytes);
}

absl::StatusOr<SessionFolder> IncidentFolder::NewSession(const Incident& incident) const {
  const std::string time =
      absl::FormatTime("%Y%m%d-%H%M%S", absl::FromUnixNanos(incident.time_ns), absl::UTCTimeZone());
  const std::string name = absl::StrCat(time, "-", NameOf(incident.kind));
  absl::StatusOr<SessionFolder> folder = SessionFolder::Create(path_ / name);
  for (int suffix = 2; absl::IsAlreadyExists(folder.status()); ++suffix) {
    folder = SessionFolder::Create(path_ / absl::StrCat(name, "-", suffix));
  }
  return folder;
}

absl::Status IncidentFolder::Describe(const Incident& incident) {
  const std::filesystem::path session = incident.session;
  if (std::error_code error; !std::filesystem::is_directory(session, error))
    return absl::OkStatus();
  return ReplaceFile(session / kIncidentFileName, IncidentAsJson(incident) + "\n");
}

std::vector<std::filesystem::path> IncidentFolder::MakeRoom(
    const std::filesystem::path& newest) const {
  std::vector<std::tuple<bool, std::filesystem::path, uint64_t>> sessions;
  uint64_t total = 0;
  std::error_code error;
  for (const auto& entry : EntriesOf(path_)) {
    if (entry.is_symlink(error) ||
        !std::filesystem::exists(entry.path() / kIncidentFileName, error)) {
      continue;
    }
    const bool is_grave =
        !absl::StrContains(entry.path().filename().string(), NameOf(IncidentKind::kSlowStep));
    total += std::get<uint64_t>(sessions.emplace_back(is_grave, entry, BytesOfSession(entry)));
  }
  absl::c_sort(sessions);
  std::vector<std::filesystem::path> removed;
  for (const auto& [is_grave, session, bytes] : sessions) {
    if (total <= max_bytes_ || session == newest) continue;
    std::filesystem::remove_all(session, error);
    if (error) continue;
    total -= bytes;
    removed.push_back(session);
  }
  return removed;
}

}  // namespace planetrace
