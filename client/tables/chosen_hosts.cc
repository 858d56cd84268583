#include "client/tables/chosen_hosts.h"

#include <fcntl.h>

#include <set>

#include "client/session/jobs.h"
#include "client/session/manifest.h"
#include "proto/base/status.h"
#include "proto/stream/stream_check.h"

namespace planetrace::tables {
namespace {

class PartlyOpenSession : public Session {
 public:
  absl::Status Load(const std::filesystem::path& folder, const std::set<std::string>& names) {
    name_ = FolderName(folder);
    ASSIGN_OR_RETURN(manifest_, ReadManifest(folder));
    origin_ns_ = manifest_.start_ns();
    for (v1::Host& host : *manifest_.mutable_hosts()) {
      LeaveOutUnaskedArguments(host);
      HostStream& stream = streams_.emplace_back();
      if (!names.contains(host.name()) || host.stream().file().empty()) continue;
      const absl::StatusOr<File> file = File::Open(folder / host.stream().file(), O_RDONLY);
      if (!file.ok()) {
        Warn(
            absl::StrCat("the events of ", host.name(), " are missing: ", file.status().message()));
        continue;
      }
      stream.path = file->path();
      ASSIGN_OR_RETURN(CheckedFrames checked, CheckFrames(*file, host));
      SetFrames(std::move(checked.frames), host, stream);
      if (!checked.warning.empty()) Warn(checked.warning);
    }
    return absl::OkStatus();
  }
};

}  // namespace

absl::StatusOr<Session> OpenChosenHosts(const std::filesystem::path& folder,
                                        const std::vector<std::string>& names) {
  PartlyOpenSession session;
  RETURN_IF_ERROR(session.Load(folder, {names.begin(), names.end()}));
  return Session(std::move(session));
}

}  // namespace planetrace::tables
