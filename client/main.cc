#include "client/commands/command.h"
#include "client/commands/tables_command.h"
#include "client/commands/terminal.h"

namespace planetrace {
namespace {

void AddCommands(Program& program) {
  AddWhyCommand(program);
  AddRunCommand(program);
  AddRecordCommand(program);
  AddPsCommand(program);
  AddStacksCommand(program);
  AddCaptureCommand(program);
  AddWatchCommand(program);
  AddFetchCommand(program);
  AddMergeCommand(program);
  AddExportCommand(program);
  AddReportCommand(program);
  AddTablesCommand(program);
  AddDoctorCommand(program);
  AddCompletionCommand(program);
}

}  // namespace
}  // namespace planetrace

int main(int argc, char** argv) {
  planetrace::PrepareProcess();
  const int exit_code = planetrace::RunProgram(
      argc, argv, planetrace::AddCommands,
      "Says why a GPU job is slow, stuck or dead, from the same seconds on every host.",
      "Example:\n"
      "  planetraced --listen 127.0.0.1:7431 --history 5min &    # on each host\n"
      "  planetrace run -- ./my_job                              # on each host\n"
      "  planetrace why HOST1 HOST2       # who is at fault, and what mending it gives back\n"
      "  planetrace stacks HOST1 HOST2    # what every thread is doing now\n"
      "  planetrace capture HOST1 HOST2 -o run1\n"
      "  planetrace report run1\n\n"
      "Exit codes: 0 complete, 1 failed, 2 wrong usage, 3 partial, 4 slower than the baseline.");
  return planetrace::FinishOutput(exit_code);
}
