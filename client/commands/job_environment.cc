#include "client/commands/job_environment.h"

#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif

#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/commands/command.h"
#include "client/commands/terminal.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

constexpr char kAgentName[] = "libplanetrace.so";

struct AgentHook {
  const char* variable;
  const char* what_it_brings;
  // NCCL 2.27.3 refuses a path, so it gets the agent's name. The loader finds the name, since the
  // agent is loaded already.
  bool is_nccl_plugin = false;
};

constexpr AgentHook kAgentHooks[] = {{"NVTX_INJECTION64_PATH", "NVTX ranges"},
                                     {"CUDA_INJECTION64_PATH", "GPU events"},
                                     {"NCCL_PROFILER_PLUGIN", "NCCL collectives", true}};

bool IsAgentPath(absl::string_view path) { return absl::EndsWith(path, kAgentName); }

// NCCL reads its settings from two files too, but lets the environment win over them.
std::string NcclSetting(const std::string& name) {
  if (std::string value = Environment(name.c_str()); !value.empty()) return value;
  std::string users_file = Environment("NCCL_CONF_FILE");
  if (users_file.empty()) users_file = Environment("HOME") + "/.nccl.conf";
  for (const std::string& path : {users_file, std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      absl::string_view rest = absl::StripTrailingAsciiWhitespace(line);
      if (absl::ConsumePrefix(&rest, name + "=")) return std::string(rest);
    }
  }
  return "";
}

// The user's libraries stay first. An agent from an outer `run` gives way, or there would be two.
std::string PreloadWith(const std::string& agent) {
  std::vector<std::string> libraries =
      absl::StrSplit(Environment("LD_PRELOAD"), absl::ByAnyChar(": "), absl::SkipEmpty());
  std::erase_if(libraries,
                [&](const std::string& one) { return one == agent || IsAgentPath(one); });
  libraries.push_back(agent);
  return absl::StrJoin(libraries, ":");
}

// AddressSanitizer refuses to start when any library is loaded ahead of it.
std::string TolerantAsanOptions() {
  std::string options = Environment("ASAN_OPTIONS");
  if (absl::StrContains(options, "verify_asan_link_order=")) return options;
  return absl::StrCat(options, options.empty() ? "" : ":", "verify_asan_link_order=0");
}

}  // namespace

void JobFlags::AddTo(Command& command) {
  command.Flag("--xla-ops", xla_ops,
               "Name JAX's kernels by their full op paths; jax.profiler and PGLE then lose those");
  command.Flag("--nccl-ends", nccl_ends,
               "Have NCCL report when collectives end; this can slow them, also between captures");
}

std::filesystem::path OwnFolder() {
  char path[4096] = "/proc/self/exe";
#ifdef __APPLE__
  uint32_t size = sizeof path;
  _NSGetExecutablePath(path, &size);
#endif
  std::error_code ignored;
  return std::filesystem::canonical(path, ignored).parent_path();
}

absl::StatusOr<std::filesystem::path> FindAgent() {
  const std::string named = Environment("PLANETRACE_AGENT");
  std::vector<std::string> candidates = {named};
  if (named.empty()) {
    candidates = {OwnFolder().parent_path() / "lib" / kAgentName, OwnFolder() / kAgentName};
  }
  for (const std::string& candidate : candidates) {
    std::error_code error;
    if (!std::filesystem::is_regular_file(candidate, error)) continue;
    const std::filesystem::path path = std::filesystem::absolute(candidate, error);
    if (path.string().find_first_of(": ") == std::string::npos) return path;
    return absl::FailedPreconditionError(
        absl::StrCat("LD_PRELOAD cannot name a path with a space or a colon: copy ", path.string(),
                     " elsewhere and set PLANETRACE_AGENT to it"));
  }
  return absl::NotFoundError(absl::StrCat("cannot find the agent at ",
                                          absl::StrJoin(candidates, " or "),
                                          ": set PLANETRACE_AGENT to the path of ", kAgentName));
}

absl::StatusOr<JobEnvironment> PlanJobEnvironment(const JobFlags& flags) {
  ASSIGN_OR_RETURN(const std::string agent, FindAgent());
  JobEnvironment job;
  job.variables = {{"LD_PRELOAD", PreloadWith(agent)}, {"ASAN_OPTIONS", TolerantAsanOptions()}};
  for (const AgentHook& hook : kAgentHooks) {
    const std::string current =
        hook.is_nccl_plugin ? NcclSetting(hook.variable) : Environment(hook.variable);
    if (current.empty() || current == agent || IsAgentPath(current)) {
      job.variables[hook.variable] = hook.is_nccl_plugin ? kAgentName : agent;
    } else {
      job.warnings.push_back(absl::StrCat(hook.variable, " is already set to ", current,
                                          " and stays so: unset it to capture ",
                                          hook.what_it_brings));
    }
  }
  if (flags.xla_ops) job.variables["PLANETRACE_XLA_OPS"] = "1";
  if (flags.nccl_ends) job.variables["PLANETRACE_NCCL_ENDS"] = "1";
  // The job may change its directory before it finds the daemon.
  if (const std::string folder = Environment(kRuntimeDirVariable); !folder.empty()) {
    std::error_code ignored;
    job.variables[kRuntimeDirVariable] = std::filesystem::absolute(folder, ignored);
  }
  return job;
}

absl::Status EnterJobEnvironment(const JobFlags& flags) {
  ASSIGN_OR_RETURN(const JobEnvironment job, PlanJobEnvironment(flags));
  for (const std::string& warning : job.warnings)
    PrintDiagnostic("planetrace: warning: " + warning);
  for (const auto& [name, value] : job.variables) setenv(name.c_str(), value.c_str(), 1);
  return absl::OkStatus();
}

int CannotRun(const absl::Status& status) {
  Failure(status);
  return absl::IsNotFound(status) ? 127 : 126;
}

}  // namespace planetrace
