#include "client/commands/terminal.h"

#include <fcntl.h>

#include <csignal>
#include <cstdio>

#include "absl/strings/str_cat.h"
#include "client/commands/progress_line.h"
#include "client/commands/queued_stderr.h"
#include "client/session/fold_lines.h"
#include "client/session/session.h"
#include "proto/base/columns.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"
#include "proto/base/text.h"

namespace planetrace {
namespace {

int first_stdout_error = 0;  // An errno. The stream keeps only a flag.

void PrintToStdout(absl::string_view text) {
  YieldToFatalSignal();
  EraseProgress();
  const bool is_written =
      fwrite(text.data(), 1, text.size(), stdout) == text.size() && fflush(stdout) == 0;
  if (!is_written && first_stdout_error == 0) first_stdout_error = errno;
}

// If a standard descriptor is closed, the next file to be opened would take its number, and results
// would be written into that file. So a placeholder takes the number. It is opened for the opposite
// direction, so using it fails just as a closed descriptor does.
void OccupyClosedStreams() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(fd, F_GETFD) >= 0) continue;
    open("/dev/null", (fd == STDIN_FILENO ? O_WRONLY : O_RDONLY) | O_CLOEXEC);
  }
}

}  // namespace

void SurviveSignal(int number) {
  struct sigaction action {};
  if (sigaction(number, nullptr, &action) != 0 || action.sa_handler == SIG_IGN) return;
  action.sa_handler = [](int /*number*/) {};
  action.sa_flags = SA_RESTART;
  sigaction(number, &action, nullptr);
}

void PrepareProcess() {
  OccupyClosedStreams();
  SurviveSignal(SIGXFSZ);  // A limit on file size is then a full disk like any other.
  RemovePendingFilesOnSignals();
  ShowProgress(true);
}

int FinishOutput(int exit_code) {
  PrintVerbatim("");
  YieldToFatalSignal();
  if (ferror(stdout) == 0) return exit_code;
  const std::string action = "cannot write standard output";
  Failure(first_stdout_error == 0 ? absl::UnknownError(action)
                                  : ErrnoError(action, first_stdout_error));
  return exit_code == kExitComplete || exit_code == kExitPartial ? kExitFailed : exit_code;
}

void PrintVerbatim(absl::string_view text) { PrintToStdout(text); }

void PrintResult(absl::string_view line) { PrintToStdout(Printable(line) + "\n"); }

void PrintDiagnostic(absl::string_view line) {
  YieldToFatalSignal();
  EraseProgress();
  WriteStderr(Printable(line) + "\n");
}

void PrintFolded(const std::vector<std::string>& lines, absl::string_view prefix) {
  for (const std::string& line : FoldLines(lines)) PrintDiagnostic(absl::StrCat(prefix, line));
}

int Failure(const absl::Status& status) {
  PrintDiagnostic(absl::StrCat("planetrace: ", status.message()));
  return kExitFailed;
}

int UsageError(absl::string_view message) {
  PrintDiagnostic(absl::StrCat("planetrace: ", message));
  return kExitUsage;
}

int ReportShortfalls(const Session& session) {
  PrintFolded(session.ImportNotes(), "planetrace: note: ");
  const std::vector<std::string> shortfalls = session.Shortfalls();
  PrintFolded(shortfalls, "planetrace: warning: ");
  return shortfalls.empty() ? kExitComplete : kExitPartial;
}

void PrintTable(const std::vector<std::vector<std::string>>& rows, absl::string_view alignment) {
  for (const std::string& line : AlignColumns(rows, alignment)) PrintResult(line);
}

}  // namespace planetrace
