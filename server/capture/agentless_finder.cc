#include "server/capture/agentless_finder.h"

#include "absl/strings/str_join.h"
#include "proto/base/command_line.h"
#include "proto/base/outcome.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "server/outside/mapped_programs.h"
#include "server/outside/process_status.h"
#include "server/outside/sampling_check.h"

namespace planetrace {
namespace {

// A younger process may be a tool that is about to end, or be between its fork and its exec.
constexpr absl::Duration kShortLife = absl::Milliseconds(300);
// One that has loaded the agent gets this long to connect, or to end after it has disconnected.
constexpr absl::Duration kTimeToConnect = absl::Seconds(3);
// A process that is of no interest may yet become Python. The older it is, the less likely that is.
constexpr absl::Duration kLongestLookPause = absl::Seconds(5);
constexpr int kMostAncestorsSearched = 64;

}  // namespace

Credentials CredentialsForJob(const Caller& caller, uid_t job_uid, pid_t pid) {
  if (caller.reader) return *caller.reader;
  const std::optional<ProcessStatus> status = ReadProcessStatus(ProcFolderOf(pid));
  if (status && status->uid.AreAll(job_uid)) return status->AsCredentials();
  return {.uid = job_uid};
}

void AgentlessFinder::Forget(pid_t pid) {
  const ProcessTable::Entry* entry = table_.Find(pid);
  if (entry == nullptr) return;
  Tracked& tracked = tracked_[pid];
  tracked = {.job_uid = tracked.job_uid, .changed_at_age = entry->Age()};
}

std::optional<uid_t> AgentlessFinder::JobUidOf(const ProcessTable::Entry& entry) const {
  const ProcessTable::Entry* ancestor = &entry;
  for (int i = 0; ancestor != nullptr && i < kMostAncestorsSearched; ++i) {
    const auto found = tracked_.find(ancestor->key.pid);
    if (found != tracked_.end() && found->second.job_uid) return found->second.job_uid;
    ancestor = table_.ParentOf(*ancestor);
  }
  return std::nullopt;
}

std::optional<AgentlessProcess> AgentlessFinder::Examine(const ProcessTable::Entry& entry,
                                                         const Tracked& tracked,
                                                         ProcessFamily& family) const {
  const pid_t pid = entry.key.pid;
  const bool is_named_by_pid = caller_.reader && filter_.names_pids();
  const std::optional<ProcessStatus> status = ReadProcessStatus(ProcFolderOf(pid));
  if (!status) return std::nullopt;
  const bool is_visible = caller_.MaySee(status->uid.real);
  // Of another user's process, the caller learns only why the kernel refuses to let it be read.
  if (!is_visible && !is_named_by_pid) return std::nullopt;

  AgentlessProcess found{
      .key = entry.key,
      .credentials = CredentialsForJob(caller_, tracked.job_uid.value_or(0), pid)};
  // With --insecure, a caller may have the daemon's capabilities and still see only one user.
  if (!is_visible && found.credentials.capabilities != 0) return std::nullopt;
  const ScopedCredentials as_caller(found.credentials);
  // Where /proc is mounted with hidepid, even that it exists is not for the caller to know.
  if (!is_visible && !(as_caller.status().ok() && ReadProcessStatus(ProcFolderOf(pid)))) {
    return std::nullopt;
  }
  if (!filter_.MatchesSlurmJobOf(pid)) return std::nullopt;
  const std::vector<std::string> arguments =
      is_visible ? ReadArguments(pid) : std::vector<std::string>();
  // It has no command line while it exits, which with a GPU may take seconds, or as a zombie.
  if (is_visible && arguments.empty() && (tracked.job_uid || !is_named_by_pid)) return std::nullopt;
  const std::string command_line = ValidUtf8(absl::StrJoin(arguments, " "));
  if (!filter_.MatchesCommand(command_line)) return std::nullopt;

  const ProgramTraits traits = as_caller.status().ok()
                                   ? ReadProgramTraits(ProcFolderOf(pid))
                                   : ProgramTraits{.is_python = IsNamedPython(ProcFolderOf(pid))};
  const bool lacks_gpu_tracing = tracked.job_uid && traits.uses_cuda && !traits.has_agent_library;
  if (!is_named_by_pid && !traits.is_python && !lacks_gpu_tracing) return std::nullopt;
  const bool is_wanted_at_once =
      (IsAskedFor() && options_.is_only_look) ||
      (is_named_by_pid && tracked.changed_at_age == absl::ZeroDuration());
  if (!is_wanted_at_once && entry.Age() - tracked.changed_at_age <
                                (traits.has_agent_library ? kTimeToConnect : kShortLife)) {
    return std::nullopt;
  }

  v1::Process& process = found.process;
  process.set_pid(pid);
  process.set_uid(status->uid.real);
  process.set_status(kComplete);
  process.set_no_agent(true);
  process.set_command(options_.with_arguments
                          ? command_line
                          : ValidUtf8(ProgramAndScript(std::vector<absl::string_view>(
                                arguments.begin(), arguments.end()))));
  process.set_rank(kNoRank);
  process.set_local_rank(kNoRank);
  process.set_role(kOtherRole);
  if (is_visible && as_caller.status().ok()) family.Describe(entry, process);
  return filter_.MatchesRank(process.rank()) ? std::optional(found) : std::nullopt;
}

std::vector<AgentlessProcess> AgentlessFinder::FindNew(
    const std::vector<std::shared_ptr<Agent>>& agents) {
  AgentsByPid connected;
  AgentsByPid visible;
  for (const auto& agent : agents) {
    if (agent->host_pid() == 0) continue;
    if (filter_.MaySee(*agent)) visible[agent->host_pid()] = agent;
    connected[agent->host_pid()] = agent;
  }
  if (!IsAskedFor() && visible.empty() && tracked_.empty()) return {};
  table_.Refresh();
  std::erase_if(tracked_, [this](const auto& one) { return table_.Find(one.first) == nullptr; });
  for (const auto& [pid, agent] : visible) {
    const ProcessTable::Entry* entry = table_.Find(pid);
    if (entry != nullptr) tracked_[pid] = {.job_uid = agent->uid(), .changed_at_age = entry->Age()};
  }

  std::vector<AgentlessProcess> found;
  ProcessFamily family(table_, visible);
  for (const auto& [pid, entry] : table_.entries()) {
    if (connected.contains(pid) || !filter_.MatchesPid(pid)) continue;
    const std::optional<uid_t> job_uid = JobUidOf(entry);
    if (!job_uid && !IsAskedFor()) continue;
    Tracked& tracked = tracked_[pid];
    tracked.job_uid = job_uid;
    const absl::Duration age = entry.Age();
    if (tracked.was_given || age < tracked.next_look_at_age) continue;
    tracked.next_look_at_age =
        age + std::min((age - tracked.changed_at_age) / 8, kLongestLookPause);
    if (std::optional<AgentlessProcess> process = Examine(entry, tracked, family)) {
      tracked.was_given = true;
      found.push_back(*std::move(process));
    }
  }
  return found;
}

std::vector<v1::Process> ListAgentless(const Caller& caller, const ProcessFilter& filter,
                                       const v1::ListProcessesRequest& request,
                                       const std::vector<std::shared_ptr<Agent>>& agents) {
  AgentlessFinder finder(
      caller, filter,
      {.all = request.all(), .with_arguments = request.arguments(), .is_only_look = true});
  std::vector<v1::Process> processes;
  for (AgentlessProcess& found : finder.FindNew(agents)) {
    const ScopedCredentials as_caller(found.credentials);
    const absl::StatusOr<OpenProcess> opened =
        as_caller.status().ok() ? OpenProcess::Open(found.key) : as_caller.status();
    if (absl::IsNotFound(opened.status())) continue;
    if (!opened.ok()) {
      Degrade(found.process, kFailed, opened.status().message());
    } else if (request.diagnose()) {
      for (const std::string& lack : CheckSamplingFromOutside(*opened, found.key.pid)) {
        AddNote(found.process, lack);
      }
    }
    found.process.set_id(kFirstAgentlessId + processes.size());
    processes.push_back(std::move(found.process));
  }
  return processes;
}

std::string HintAtAgentlessProcesses(const Caller& caller, const ProcessFilter& filter) {
  if (filter.names_processes()) {
    if (!caller.reader) return caller.why_no_reader;
    return "the daemon also looked among the processes with no agent (`planetrace ps --all`), but "
           "from a container it sees others only if they share its pid namespace "
           "(shareProcessNamespace in a pod, --pid in Docker)";
  }
  if (!caller.reader) return "";
  ProcessTable table;
  table.Refresh();
  size_t count = 0;
  for (const auto& [pid, entry] : table.entries()) {
    if (!IsNamedPython(ProcFolderOf(pid))) continue;
    const std::optional<ProcessStatus> status = ReadProcessStatus(ProcFolderOf(pid));
    if (status && caller.MaySee(status->uid.real) && filter.MatchesSlurmJobOf(pid)) {
      ++count;
    }
  }
  if (count == 0) return "";
  return absl::StrCat("it has ", Plural(count, "Python process", "Python processes"),
                      " with no agent, which `planetrace ps --all` lists, and which --pid or "
                      "--command reads from outside");
}

}  // namespace planetrace
