#include "client/discovery/discovery.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "client/discovery/host_list.h"
#include "client/discovery/subprocess.h"
#include "proto/base/address.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

constexpr size_t kMaxHostsFileBytes = 16 << 20;

absl::StatusOr<std::string> NodesOfSlurmJob(const std::string& job, absl::Duration timeout) {
  ASSIGN_OR_RETURN(const CommandResult result,
                   RunCommand({"squeue", "--noheader", "--format=%N", "--jobs=" + job},
                              kMaxHostsFileBytes, timeout));
  const auto& [outcome, nodes] = result;
  if (outcome == kCommandNotFound) {
    return absl::NotFoundError("--slurm-job needs squeue: run this on a node of the cluster");
  }
  if (outcome != 0) return absl::NotFoundError("squeue could not look up the job " + job);
  if (absl::StripAsciiWhitespace(nodes).empty()) {
    return absl::NotFoundError("the Slurm job " + job + " has no nodes: it is pending or over");
  }
  return nodes;
}

}  // namespace

absl::StatusOr<std::vector<Target>> DiscoverTargets(const HostSources& sources,
                                                    NameResolver resolve, absl::Duration timeout) {
  HostList hosts(sources.default_port);
  for (const std::string& list : sources.lists) RETURN_IF_ERROR(hosts.Add(list));
  if (!sources.lists.empty() && hosts.Unique().empty()) {
    return absl::InvalidArgumentError("the list of hosts is empty");
  }
  for (const std::string& file : sources.files) {
    ASSIGN_OR_RETURN(const std::string content,
                     ReadFile(file == "-" ? "/dev/stdin" : file, kMaxHostsFileBytes));
    RETURN_IF_ERROR(hosts.AddFile(content, file));
  }
  for (const std::string& job : sources.slurm_jobs) {
    ASSIGN_OR_RETURN(const std::string nodes, NodesOfSlurmJob(job, timeout));
    RETURN_IF_ERROR(hosts.Add(nodes));
  }
  std::map<std::string, std::string> dns_name_of;
  for (const std::string& text : sources.dns_names) {
    ASSIGN_OR_RETURN(const Address name, ParseAddress(text, sources.default_port));
    ASSIGN_OR_RETURN(std::vector<std::string> numbers, resolve(name.ToString()));
    std::sort(numbers.begin(), numbers.end());  // Name servers shuffle them.
    for (const std::string& number : numbers) {
      RETURN_IF_ERROR(hosts.Add(number));
      dns_name_of[number] = name.host;
    }
  }
  std::vector<Target> targets;
  for (const std::string& address : hosts.Unique()) {
    targets.push_back({.address = address, .tls_name = dns_name_of[address]});
  }
  return targets;
}

}  // namespace planetrace
