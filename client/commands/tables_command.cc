#include "client/commands/tables_command.h"

#include <sys/stat.h>

#include <memory>

#include "absl/algorithm/container.h"
#include "client/commands/terminal.h"
#include "client/export/freed_memory.h"
#include "client/export/timeline.h"
#include "client/import/inputs.h"
#include "client/session/manifest.h"
#include "client/tables/table_server.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

struct TablesFlags {
  std::vector<std::string> inputs;
  std::vector<std::string> hosts;
};

bool IsSessionFolder(const std::string& input) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::path(input) / kManifestName, ignored);
}

absl::Status OpenAndServe(const TablesFlags& flags, tables::Channel& channel) {
  const bool is_slice =
      !flags.hosts.empty() && flags.inputs.size() == 1 && IsSessionFolder(flags.inputs[0]);
  ASSIGN_OR_RETURN(Session session, is_slice ? Session::Open(flags.inputs[0], {flags.hosts.begin(),
                                                                               flags.hosts.end()})
                                             : OpenInputs(flags.inputs));
  if (!is_slice) RETURN_IF_ERROR(HostsWithData(session).status());
  // Importing is slow, and a pipe can be read only once. So further readers get a session.
  std::filesystem::path copy;
  if (!absl::c_all_of(flags.inputs, IsSessionFolder)) {
    ASSIGN_OR_RETURN(TemporaryFolder scratch, TemporaryFolder::Create());
    copy = std::filesystem::absolute(scratch.path() / "session");
    RETURN_IF_ERROR(session.SaveAs(copy));
    session.KeepAlive(std::move(scratch));
  }
  ReuseFreedMemory();
  return tables::ServeTables(session, flags.hosts, copy, channel);
}

int RunTables(const TablesFlags& flags) {
  struct stat output {};
  if (fstat(STDOUT_FILENO, &output) != 0 || !S_ISSOCK(output.st_mode)) {
    return UsageError("this command serves the Python package: run python -m planetrace.tables");
  }
  tables::Channel channel(STDOUT_FILENO);
  channel.EndWithPeer();
  const absl::Status status = OpenAndServe(flags, channel);
  return status.ok() ? kExitComplete : Failure(status);
}

}  // namespace

void AddTablesCommand(Program& program) {
  auto flags = std::make_shared<TablesFlags>();
  Command(program, "tables", "Decode for `python -m planetrace.tables`, which writes Parquet",
          "  python -m planetrace.tables run1 -o run1-tables")
      .Operands("INPUT...", flags->inputs)
      .Option("--host", flags->hosts, "Only this host")
      .Placeholder("NAME")
      .Run([flags] { return RunTables(*flags); });
}

}  // namespace planetrace
