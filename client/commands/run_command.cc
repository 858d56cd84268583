#include <memory>

#include "client/commands/command.h"
#include "client/commands/job_environment.h"
#include "client/commands/terminal.h"
#include "proto/base/child_process.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"
#include "proto/base/text.h"

namespace planetrace {
namespace {

struct RunFlags {
  std::vector<std::string> command;
  JobFlags job;
  bool print_env = false;
};

int PrintJobEnvironment(const JobFlags& flags) {
  const absl::StatusOr<JobEnvironment> job = PlanJobEnvironment(flags);
  if (!job.ok()) return Failure(job.status());
  for (const auto& warning : job->warnings) PrintDiagnostic("planetrace: warning: " + warning);
  for (const auto& [name, value] : job->variables) PrintResult(name + "=" + ShellWord(value));
  return kExitComplete;
}

int RunJob(const RunFlags& flags) {
  if (flags.print_env) return PrintJobEnvironment(flags.job);
  if (flags.command.empty()) return UsageError("run needs a command: planetrace run -- CMD...");
  if (const absl::Status status = EnterJobEnvironment(flags.job); !status.ok())
    return Failure(status);
  return CannotRun(Exec(flags.command));
}

}  // namespace

void AddRunCommand(Program& program) {
  auto flags = std::make_shared<RunFlags>();
  Command command(program, "run", "Start a job so that it can be captured later",
                  "  planetrace run -- torchrun --nproc-per-node 8 train.py\n"
                  "  env $(planetrace run --print-env) ./my_job");
  flags->job.AddTo(command);
  command.Rest("[-- CMD...]", flags->command)
      .Flag("--print-env", flags->print_env, "Print the variables that it would set, and exit")
      .Run([flags] { return RunJob(*flags); });
}

}  // namespace planetrace
