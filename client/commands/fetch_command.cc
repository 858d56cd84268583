#include <memory>

#include "client/capture/fetch.h"
#include "client/commands/cluster_flags.h"
#include "client/commands/progress_view.h"
#include "client/commands/recording.h"
#include "client/commands/terminal.h"
#include "client/session/session.h"

namespace planetrace {
namespace {

struct FetchFlags {
  std::vector<std::string> folders;
  std::string logdir;
  ConnectionFlags connection;
};

int Fetch(const FetchFlags& flags) {
  if (flags.folders.size() != 1) return UsageError("fetch takes one session's folder");
  RaiseDescriptorLimit();
  std::optional<ProgressView> view(0);
  absl::StatusOr<v1::Manifest> manifest =
      FetchSession(flags.folders[0], flags.connection.dial, flags.connection.timeout(), *view);
  const bool was_interrupted = view->was_interrupted();
  view.reset();
  if (!manifest.ok()) return UsageErrorOrFailure(manifest.status());
  // What is on this disk may have come to harm since it arrived.
  absl::StatusOr<Session> session = Session::Open(flags.folders[0]);
  if (!session.ok()) return Failure(session.status());
  if (!was_interrupted) session->Verify();
  *manifest->mutable_warnings() = session->manifest().warnings();
  return ConcludeSession(*manifest, flags.folders[0], flags.logdir);
}

}  // namespace

void AddFetchCommand(Program& program) {
  auto flags = std::make_shared<FetchFlags>();
  Command command(program, "fetch", "Finish an interrupted download",
                  "  planetrace fetch run1\n"
                  "  planetrace fetch run1 --tls-ca ca.pem --token-file token --logdir logs");
  command.Operands("DIR", flags->folders);
  AddLogdirOption(command, flags->logdir);
  flags->connection.AddTo(command);
  command.Run([flags] { return Fetch(*flags); });
}

}  // namespace planetrace
