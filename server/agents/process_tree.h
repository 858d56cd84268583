// Decides who each process is: its job, its role and its rank.
//
// A variable such as RANK or SLURM_PROCID is inherited, so it does not make a process a rank. What
// counts is how a process differs from those that it descends from:
//
//   torchrun               SLURM_PROCID=1            launcher   it started ranks, and is none
//   itself
//     python train.py      RANK=11, PyTorch says 11  rank 11
//       loader             RANK=11                   worker     it only inherited the variable
//     resource tracker     SLURM_PROCID=1            other      a launcher's helper
#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "proto/base/contract.h"
#include "proto/session.pb.h"

namespace planetrace {

// What a process says of itself. The fields are those of kHello in tracer/abi/messages.h.
struct RankClaim {
  bool operator==(const RankClaim&) const = default;

  int32_t rank = kNoRank;
  int32_t local_rank = kNoRank;
  int32_t world_size = 0;
  bool rank_is_own = false;
  std::string launch;
  bool hands_out_ranks = false;
  std::string job;
};

// The job of a process that belongs to no other, like "pid-41@gpu01".
std::string NameOfLoneProcess(int32_t pid);

// Processes may come in any order. Any thread may call any method.
class ProcessTree {
 public:
  // It lasts as long as the process or any of its descendants is held.
  struct Node;

  // `lineage` names the process, its parent and so on. One user's are never another's.
  std::shared_ptr<Node> Place(uid_t uid, const std::vector<std::string>& lineage);
  // `launches` are those that a child could inherit from it. `name` names the job of a process that
  // belongs to no other.
  void SetClaim(Node& node, const RankClaim& claim, const std::vector<std::string>& launches,
                const std::string& name);

  // Sets the job, role, rank, local rank and world size.
  void Describe(const Node& node, v1::Process& process) const;

 private:
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::weak_ptr<Node>> nodes_ ABSL_GUARDED_BY(mutex_);
  size_t size_to_prune_at_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace planetrace
