#include "client/discovery/discovery.h"

#include <algorithm>
#include <map>

#include "client/discovery/host_list.h"
#include "proto/base/address.h"
#include "proto/base/file.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

constexpr size_t kMaxHostsFileBytes = 16 << 20;

}  // namespace

absl::StatusOr<std::vector<Target>> DiscoverTargets(const HostSources& sources,
                                                    const std::vector<SlurmNode>& slurm_nodes,
                                                    NameResolver resolve) {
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
  std::map<std::string, std::string> name_of;  // By address: what its certificate will say.
  for (const SlurmNode& node : slurm_nodes) {
    const std::string address = Address{node.address, sources.default_port}.ToString();
    RETURN_IF_ERROR(hosts.Add(address));
    if (node.name != node.address) name_of[address] = node.name;
  }
  for (const std::string& text : sources.dns_names) {
    ASSIGN_OR_RETURN(const Address name, ParseAddress(text, sources.default_port));
    ASSIGN_OR_RETURN(std::vector<std::string> numbers, resolve(name.ToString()));
    std::sort(numbers.begin(), numbers.end());  // Name servers shuffle them.
    for (const std::string& number : numbers) {
      RETURN_IF_ERROR(hosts.Add(number));
      name_of[number] = name.host;
    }
  }
  std::vector<Target> targets;
  for (const std::string& address : hosts.Unique()) {
    targets.push_back({.address = address, .tls_name = name_of[address]});
  }
  return targets;
}

}  // namespace planetrace
