#include "client/discovery/slurm.h"

#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/discovery/host_list.h"
#include "client/discovery/subprocess.h"
#include "proto/base/address.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

constexpr size_t kMaxSlurmOutputBytes = 64 << 20;

// One job that has nodes, or had them.
struct Allocation {
  std::string nodes;  // Like "gpu[01-04]".
  std::string id;
  std::string label;  // Like "4242", "4242_3" or "4242+1".
};

// From lines like "gpu[01-04]|4245|4242_3".
std::vector<Allocation> ParseAllocations(const CommandResult& result, const std::string& job) {
  std::vector<Allocation> allocations;
  if (result.exit_code != 0) return allocations;
  for (const absl::string_view line : absl::StrSplit(result.output, '\n')) {
    std::vector<std::string> fields = absl::StrSplit(absl::StripAsciiWhitespace(line), '|');
    fields.resize(3, job);
    if (fields[0].empty() || fields[0] == "None assigned") continue;
    // Slurm takes "4242+0" for "4242", and lists all components.
    if (absl::StrContains(job, '+') && fields[2] != job) continue;
    allocations.push_back({fields[0], fields[1], fields[2]});
  }
  return allocations;
}

absl::StatusOr<CommandResult> AskSqueue(const std::string& job, const std::string& states,
                                        absl::Duration timeout, StandardError errors) {
  return RunCommand(
      {"squeue", "--noheader", "--format=%N|%A|%i", "--states=" + states, "--jobs=" + job},
      kMaxSlurmOutputBytes, timeout, errors);
}

// sacct comes first: squeue forgets a job after MinJobAge, and of one that is completing it lists
// only the nodes that are not done yet. But a cluster may keep no accounts.
absl::StatusOr<std::vector<Allocation>> FindEndedJob(const std::string& job,
                                                     absl::Duration timeout) {
  const absl::StatusOr<CommandResult> accounts =
      RunCommand({"sacct", "--noheader", "--allocations", "--parsable2",
                  "--format=NodeList,JobIDRaw,JobID", "--jobs=" + job},
                 kMaxSlurmOutputBytes, timeout, StandardError::kHidden);
  std::vector<Allocation> allocations;
  if (accounts.ok()) allocations = ParseAllocations(*accounts, job);
  if (!allocations.empty()) return allocations;
  ASSIGN_OR_RETURN(const CommandResult queue,
                   AskSqueue(job, "all", timeout, StandardError::kShown));
  allocations = ParseAllocations(queue, job);
  if (!allocations.empty()) return allocations;
  return absl::NotFoundError(queue.exit_code == 0
                                 ? "the Slurm job " + job +
                                       " has no nodes: it is pending, or never started"
                                 : "neither squeue nor sacct could look up the job " + job);
}

// An array's id is also the SLURM_JOB_ID of one of its tasks, so it may mean that task or all.
// Adds the job to `ended` if no part of it is running.
absl::StatusOr<std::vector<Allocation>> AllocationsOf(absl::string_view named,
                                                      absl::Duration timeout,
                                                      std::vector<std::string>& ended) {
  const bool wants_all_tasks = absl::ConsumeSuffix(&named, "_*");
  const std::string job(named);
  if (job.empty()) return absl::InvalidArgumentError("--slurm-job needs a job's id, like 4242");
  ASSIGN_OR_RETURN(const CommandResult queue,
                   AskSqueue(job, "RUNNING,SUSPENDED,STOPPED,CONFIGURING,SIGNALING,RESIZING",
                             timeout, StandardError::kHidden));
  if (queue.exit_code == kCommandNotFound) {
    return absl::NotFoundError("--slurm-job needs squeue: run this on a node of the cluster");
  }
  std::vector<Allocation> allocations = ParseAllocations(queue, job);
  const bool is_running = !allocations.empty();
  if (!is_running) {
    ASSIGN_OR_RETURN(allocations, FindEndedJob(job, timeout));
    ended.push_back(job);
  }
  const std::string& first = allocations[0].label;
  if (wants_all_tasks || allocations.size() == 1 || !absl::StrContains(first, '_')) {
    return allocations;
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "the Slurm job ", job, " is an array with ", allocations.size(), is_running ? " running" : "",
      " tasks: name one, like --slurm-job ", first, ", or all, as '", job, "_*'"));
}

// By node name. It is empty on a cluster that hides its nodes from users (PrivateData=nodes).
absl::StatusOr<std::map<std::string, std::string>> AskSinfoForAddresses(absl::Duration timeout) {
  ASSIGN_OR_RETURN(const CommandResult result,
                   RunCommand({"sinfo", "--noheader", "--all", "--Node", "--format=%N|%o"},
                              kMaxSlurmOutputBytes, timeout, StandardError::kHidden));
  std::map<std::string, std::string> addresses;
  for (const absl::string_view line : absl::StrSplit(result.output, '\n')) {
    const std::pair<std::string, std::string> node =
        absl::StrSplit(absl::StripAsciiWhitespace(line), '|');
    if (!node.second.empty()) addresses.insert(node);
  }
  return addresses;
}

}  // namespace

absl::StatusOr<SlurmJobs> FindSlurmJobs(const std::vector<std::string>& lists,
                                        absl::Duration timeout) {
  SlurmJobs jobs;
  if (lists.empty()) return jobs;
  HostList names(kDefaultPort);
  for (const std::string& list : lists) {
    for (const absl::string_view job : absl::StrSplit(list, ',')) {
      ASSIGN_OR_RETURN(const std::vector<Allocation> allocations,
                       AllocationsOf(job, timeout, jobs.ended));
      for (const Allocation& allocation : allocations) {
        jobs.ids.push_back(allocation.id);
        RETURN_IF_ERROR(names.Add(allocation.nodes));
      }
    }
  }
  ASSIGN_OR_RETURN(const auto addresses, AskSinfoForAddresses(timeout));
  for (const std::string& name_and_port : names.Unique()) {
    ASSIGN_OR_RETURN(const Address node, ParseAddress(name_and_port, kDefaultPort));
    const auto found = addresses.find(node.host);
    jobs.nodes.push_back({node.host, found == addresses.end() ? node.host : found->second});
  }
  return jobs;
}

}  // namespace planetrace
