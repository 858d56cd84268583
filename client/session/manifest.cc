#include "client/session/manifest.h"

#include <fcntl.h>

#include "absl/strings/strip.h"
#include "client/session/message_json.h"
#include "proto/base/contract.h"
#include "proto/base/file.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/xplane/framing.h"

namespace planetrace {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxManifestBytes = 256 << 20;
constexpr char kReserveName[] = ".reserve";

absl::Status NameIsTaken(const fs::path& path) {
  return absl::AlreadyExistsError(absl::StrCat(
      path.string(), " already exists and is never overwritten: give -o another name"));
}

}  // namespace

absl::StatusOr<v1::Manifest> ReadManifest(const fs::path& folder) {
  const fs::path path = folder / kManifestName;
  ASSIGN_OR_RETURN(const std::string json, ReadFile(path, kMaxManifestBytes));
  v1::Manifest manifest;
  const absl::Status parsed = FromJson(absl::StripPrefix(json, "\uFEFF"), manifest);
  if (!parsed.ok() || manifest.format_version() == 0) {
    return absl::DataLossError(
        absl::StrCat(path.string(), " is damaged or is no session: ",
                     parsed.ok() ? "it has no format_version" : parsed.message()));
  }
  if (manifest.format_version() > kSummaryFormatVersion) {
    return absl::UnimplementedError(
        absl::StrCat(path.string(), " has format version ", manifest.format_version(),
                     " and this planetrace reads up to ", kSummaryFormatVersion, ": upgrade it"));
  }
  for (const v1::Host& host : manifest.hosts()) {
    const std::string& file = host.stream().file();
    if (!file.empty() && file != SafeFileName(file)) {
      return absl::DataLossError(
          absl::StrCat(path.string(), " names a file outside the session: ", file));
    }
  }
  return manifest;
}

absl::Status SessionFolder::CheckFree(const fs::path& path) {
  std::error_code error;
  const bool is_free =
      !fs::exists(path, error) || (fs::is_directory(path, error) && fs::is_empty(path, error));
  return is_free ? absl::OkStatus() : NameIsTaken(path);
}

absl::StatusOr<SessionFolder> SessionFolder::Create(const fs::path& path, PendingFiles& pending) {
  RETURN_IF_ERROR(CheckFree(path));
  SessionFolder folder(path);
  folder.created_ = MissingFolders(path);
  RETURN_IF_ERROR(pending.CreateFolders(path));
  // Of two clients that race for one folder, one creates this file.
  const absl::Status claim = pending.CreateFile(path / kManifestName).status();
  if (!claim.ok()) return absl::IsAlreadyExists(claim) ? NameIsTaken(path) : claim;
  return folder;
}

absl::StatusOr<SessionFolder> SessionFolder::Create(const fs::path& path) {
  PendingFiles pending;
  ASSIGN_OR_RETURN(SessionFolder folder, Create(path, pending));
  pending.Keep();
  return folder;
}

std::string SessionFolder::StreamName(size_t host_index) {
  return absl::StrCat("host-", host_index, ".chunks");
}

absl::Status SessionFolder::ReserveSpace(size_t hosts) {
  constexpr size_t kBytesPerHost = 32 << 10;
  ASSIGN_OR_RETURN(File file, File::Open(path_ / kReserveName, O_WRONLY | O_CREAT | O_TRUNC));
  const std::string block(kBytesPerHost, ' ');
  absl::Status status;
  for (size_t i = 0; i <= hosts && status.ok(); ++i) status = file.Append(block);
  if (!status.ok()) unlink(file.path().c_str());
  return status;
}

absl::Status SessionFolder::Save(v1::Manifest manifest) {
  const bool has_summaries = std::ranges::any_of(
      manifest.hosts(), [](const v1::Host& host) { return host.stream().has_summary(); });
  manifest.set_format_version(has_summaries ? kSummaryFormatVersion : kFormatVersion);
  manifest.set_written_by("planetrace " PLANETRACE_VERSION);
  return ReplaceFile(path_ / kManifestName, ToJson(manifest));
}

absl::Status SessionFolder::Finish(v1::Manifest manifest) {
  unlink((path_ / kReserveName).c_str());
  return Save(std::move(manifest));
}

void SessionFolder::Discard() {
  unlink((path_ / kReserveName).c_str());
  unlink((path_ / kManifestName).c_str());
  for (auto folder = created_.rbegin(); folder != created_.rend(); ++folder) rmdir(folder->c_str());
}

int ExitCodeOf(const v1::Manifest& manifest) {
  bool any_usable = false;
  bool all_complete = manifest.warnings().empty();
  for (const v1::Host& host : manifest.hosts()) {
    any_usable = any_usable || host.status() == kComplete || host.status() == kPartial;
    // A host that a filter left out is as the user asked.
    all_complete = all_complete && (host.status() == kComplete || host.status() == kSkipped);
  }
  if (!any_usable) return kExitFailed;
  return all_complete ? kExitComplete : kExitPartial;
}

}  // namespace planetrace
