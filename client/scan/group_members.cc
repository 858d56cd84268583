#include "client/scan/group_members.h"

#include <map>

#include "absl/container/flat_hash_map.h"
#include "tracer/abi/rank_list.h"

namespace planetrace::report {
namespace {

// What the processes of a job say about one communicator.
struct CommunicatorClaims {
  NameId members = kNoName;
  int size = Collective::kUnknown;
  std::map<int, int> job_ranks;  // By the rank in the communicator.
  bool is_contradictory = false;

  void Add(const analysis::Group& group, int job_rank) {
    if (group.members != kNoName) members = group.members;
    if (group.own_rank < 0 || group.own_rank >= group.size || job_rank < 0) return;
    const int claimed = job_ranks.try_emplace(group.own_rank, job_rank).first->second;
    is_contradictory |= claimed != job_rank || (size >= 0 && size != group.size);
    size = group.size;
  }

  NameId Members(analysis::Names& names) const {
    if (members != kNoName || is_contradictory || std::ssize(job_ranks) != size) return members;
    std::vector<int> ranks;
    ranks.reserve(job_ranks.size());
    for (const auto& [own_rank, job_rank] : job_ranks) ranks.push_back(job_rank);
    std::vector<char> buffer((ranks.size() + 1) * abi::kMostBytesOfRankRange);
    const std::string_view text = abi::FormatRankList(ranks, buffer);
    return names.Intern({text.data(), text.size()});
  }
};

}  // namespace

void CompleteGroupMembers(Profile& profile, const Job& job) {
  std::map<uint64_t, CommunicatorClaims> claims;
  for (const int i : job.members) {
    const ProcessProfile& process = profile.processes[i];
    for (const analysis::Group& group : process.groups) {
      claims[group.communicator].Add(group, process.rank);
    }
  }
  absl::flat_hash_map<uint64_t, NameId> members;
  for (const auto& [communicator, claimed] : claims) {
    members[communicator] = claimed.Members(profile.names);
  }
  const auto complete = [&](auto& item) {
    const auto found = members.find(item.communicator);
    if (item.members == kNoName && found != members.end()) item.members = found->second;
  };
  for (const int i : job.members) {
    ProcessProfile& process = profile.processes[i];
    for (analysis::Group& group : process.groups) complete(group);
    for (Collective& item : process.collectives) complete(item);
    for (Collective& item : process.open) complete(item);
    if (!process.folding) continue;
    complete(process.folding->first_receive);
    for (Folding::Repeated& kind : process.folding->heaviest) complete(kind.shortest);
  }
}

}  // namespace planetrace::report
