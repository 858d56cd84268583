// Finds the processes with no agent that a request is about:
//
//   - any process that --pid names
//   - the Python processes that --command matches, or for `ps --all` all of them
//   - the Python and CUDA processes that a job with an agent has started without one
//
// The last kind is part of a job that the caller may capture anyway. So for a caller who may read
// no other process, it is read with the rights of the job's own user.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "server/capture/coordinator.h"
#include "server/capture/process_filter.h"
#include "server/outside/process_family.h"

namespace planetrace {

// Agents count their ids up from 1, and never get this far.
inline constexpr uint32_t kFirstAgentlessId = 1U << 30;

struct AgentlessProcess {
  ProcessKey key;
  v1::Process process;  // All but its id.
  Credentials credentials;
};

// Whose rights to read a process with that is part of a job of `job_uid`.
Credentials CredentialsForJob(const Caller& caller, uid_t job_uid, pid_t pid);

// One thread at a time may use it.
class AgentlessFinder {
 public:
  struct Options {
    bool all = false;
    bool with_arguments = false;
    // There will be no second look, so a process that was asked for is taken although it is so
    // young that its agent may be about to connect.
    bool is_only_look = false;
  };

  // The first two must outlive it.
  AgentlessFinder(const Caller& caller, const ProcessFilter& filter, Options options)
      : caller_(caller), filter_(filter), options_(options) {}

  // Those that it has not given before. `agents` are all that are connected.
  std::vector<AgentlessProcess> FindNew(const std::vector<std::shared_ptr<Agent>>& agents);
  // The process has called exec, and may be given again.
  void Forget(pid_t pid);

 private:
  struct Tracked {
    std::optional<uid_t> job_uid;   // Set if it has had an agent, or descends from one that has.
    absl::Duration changed_at_age;  // When it last had an agent, or called exec.
    absl::Duration next_look_at_age;
    bool was_given = false;
  };

  std::optional<uid_t> JobUidOf(const ProcessTable::Entry& entry) const;
  bool IsAskedFor() const { return caller_.reader && (options_.all || filter_.names_processes()); }
  std::optional<AgentlessProcess> Examine(const ProcessTable::Entry& entry, const Tracked& tracked,
                                          ProcessFamily& family) const;

  const Caller& caller_;
  const ProcessFilter& filter_;
  const Options options_;
  ProcessTable table_;
  std::map<pid_t, Tracked> tracked_;
};

// For `planetrace ps --all` and `doctor`. One that cannot be read has the status `failed`, and says
// why.
std::vector<v1::Process> ListAgentless(const Caller& caller, const ProcessFilter& filter,
                                       const v1::ListProcessesRequest& request,
                                       const std::vector<std::shared_ptr<Agent>>& agents);

// What to add to the reason of a result that has no process. It may be empty.
std::string HintAtAgentlessProcesses(const Caller& caller, const ProcessFilter& filter);

}  // namespace planetrace
