#pragma once

#include <string>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "absl/functional/function_ref.h"
#include "proto/xplane/chunk.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {

// The argument that marks an operator or a kernel as a collective.
inline constexpr absl::string_view kCollectiveNameArgument = "Collective name";

// Appends the stats that match a collective across ranks. `find` gives one of the arguments that
// PyTorch puts on "record_param_comms", and that Kineto copies, in part, to the kernel.
void AddCollectiveStats(absl::FunctionRef<std::optional<StatValue>(absl::string_view)> find,
                        std::vector<NamedStat>& stats);

// The arguments that TorchGroups reads, which a kernel takes from its operator if it lacks them.
inline constexpr absl::string_view kGroupArguments[] = {
    "Process Group Name", "Process Group Ranks", "Global rank stride", "Dst Rank",
    "Src Rank",           stat::kCollectiveType};

// Adds the stats that depend on the process's own rank, which a trace may give after its events.
class TorchGroups {
 public:
  // Either may be unknown: kNoRank, or 0.
  TorchGroups(int32_t rank, int32_t world_size) : rank_(rank), world_size_(world_size) {}

  // `stats` are those of any kernel. The texts of the new ones are valid until the next call.
  void Complete(std::vector<NamedStat>& stats);

 private:
  struct Members {
    std::vector<int> ranks;  // Empty if they are not known.
    std::string text;
    int own_index = -1;
  };

  const Members& MembersOf(absl::string_view list, int64_t size, bool is_evenly_spaced);

  const int32_t rank_;
  const int32_t world_size_;
  absl::node_hash_map<std::string, Members> members_;
  size_t remembered_ranks_ = 0;
  std::string group_;
  std::string type_;
};

}  // namespace planetrace
