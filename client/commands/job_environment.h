// What a job needs in its environment to be captured.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace planetrace {

// The folder of the running `planetrace`, with links followed.
std::filesystem::path OwnFolder();

// $PLANETRACE_AGENT, else libplanetrace.so in ../lib or beside this program.
absl::StatusOr<std::filesystem::path> FindAgent();

class Command;

// The flags of the commands that start a job.
struct JobFlags {
  void AddTo(Command& command);

  bool xla_ops = false;
  bool nccl_ends = false;
};

struct JobEnvironment {
  std::map<std::string, std::string> variables;  // To set on top of this process's.
  std::vector<std::string> warnings;             // One for each of the user's that is in the way.
};

absl::StatusOr<JobEnvironment> PlanJobEnvironment(const JobFlags& flags = {});

// Prints the warnings and sets the variables in this process, for a command to inherit.
absl::Status EnterJobEnvironment(const JobFlags& flags = {});

// Prints why the job did not start, and returns the shell's exit code for that: 126 or 127.
int CannotRun(const absl::Status& status);

}  // namespace planetrace
