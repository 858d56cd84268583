#include "tests/fuzz/import_targets.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/strings/str_split.h"
#include "client/import/inputs.h"
#include "client/session/manifest.h"
#include "client/session/session.h"
#include "proto/base/status.h"
#include "proto/stream/event_stream.h"

namespace planetrace {
namespace {

void RequireOfImport(bool holds) {
  if (!holds) abort();
}

void WriteInput(const std::filesystem::path& path, absl::string_view content) {
  RequireOfImport(File::Open(path, O_WRONLY | O_CREAT | O_TRUNC)->Append(content).ok());
}

std::vector<ImportOutcome::Event> ReadAllEvents(Session& session) {
  std::vector<ImportOutcome::Event> events;
  for (int host = 0; host < session.host_count(); ++host) {
    EventStream stream(session, host);
    while (const Event* event = stream.Next())
      events.push_back({event->name(), event->duration_ps});
  }
  std::sort(events.begin(), events.end());
  return events;
}

}  // namespace

absl::StatusOr<ImportOutcome> ImportBytes(absl::string_view content) {
  return ImportFiles({std::string(content)});
}

absl::StatusOr<ImportOutcome> ImportFiles(const std::vector<std::string>& contents) {
  const TemporaryFolder folder = *TemporaryFolder::Create();
  std::vector<std::string> paths;
  for (const std::string& content : contents) {
    const std::string number = contents.size() == 1 ? "" : absl::StrCat(paths.size());
    WriteInput(paths.emplace_back(folder.path() / ("input" + number)), content);
  }
  ASSIGN_OR_RETURN(Session session, OpenInputs(paths));
  ImportOutcome outcome{.events = ReadAllEvents(session)};
  outcome.manifest = session.manifest();
  outcome.is_complete = session.Shortfalls().empty();
  uint64_t delivered = 0;
  for (const v1::Host& host : outcome.manifest.hosts()) {
    for (const v1::Process& process : host.processes()) {
      delivered += process.events();
      outcome.dropped += process.dropped();
      RequireOfImport(!process.job().empty() && !process.role().empty());
    }
  }
  // The reader warns of events that it leaves out for being weeks after the rest.
  RequireOfImport(delivered == outcome.events.size() || !outcome.manifest.warnings().empty());
  RequireOfImport(outcome.dropped == 0 || !outcome.is_complete);
  return outcome;
}

// The first byte decides which importer a file goes to, so these two put their own in front.
void FuzzTraces(absl::string_view input) {
  const bool is_json = !input.empty() && (input[0] == '{' || input[0] == '[');
  ImportBytes(absl::StrCat(is_json ? "" : "[", input)).IgnoreError();
}

void FuzzXSpaces(absl::string_view input) {
  const bool starts_with_plane = !input.empty() && input[0] == '\n';
  ImportBytes(absl::StrCat(starts_with_plane ? "" : "\n", input)).IgnoreError();
}

// Dumps are read against each other, so the input is those of up to four ranks.
void FuzzFlightDumps(absl::string_view input) {
  const std::vector<std::string> dumps = absl::StrSplit(input, absl::MaxSplits("@@", 3));
  ImportFiles(dumps).IgnoreError();
}

// The manifest lies beside a sound stream, so that its clocks and process ids are put to use.
void FuzzManifests(absl::string_view input) {
  static const std::string stream = [] {
    const TemporaryFolder folder = *TemporaryFolder::Create();
    WriteInput(folder.path() / "trace",
               R"([{"ph":"X","name":"a","pid":1,"tid":1,"ts":1700000000000000,"dur":5}])");
    return *ReadFile(OpenInputs({folder.path() / "trace"})->stream(0).path, 1 << 20);
  }();
  const TemporaryFolder folder = *TemporaryFolder::Create();
  WriteInput(folder.path() / SessionFolder::StreamName(0), stream);
  WriteInput(folder.path() / kManifestName, input);
  // Named twice, so that it is also merged.
  absl::StatusOr<Session> session = OpenInputs({folder.path(), folder.path()});
  if (!session.ok()) return;
  ReadAllEvents(*session);
  session->Shortfalls();
  session->ImportNotes();
  const std::filesystem::path copy = folder.path() / "copy";
  RequireOfImport(!session->SaveAs(copy).ok() ||
                  Session::Open(copy)->host_count() == session->host_count());
}

}  // namespace planetrace
