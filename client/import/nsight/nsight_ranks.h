// Which rank each process of an Nsight Systems export is.
//
// A process that uses no GPU only helps those that do; with no GPU, steps decide. For the others,
// the first of these counts that gives each a rank of its own:
//
//   1. The ranks that Nsight saw MPI give.
//   2. If there is one process, a launcher's variables in the environment that nsys was started in.
//   3. The largest NCCL communicator that each made.
//   4. The names of the processes, or, later and for one process, of the file.
//   5. The order of their GPUs. The environment's rank is then the node's, as under `srun nsys
//      profile torchrun`, and all nodes are taken to have as many ranks.
#pragma once

#include "client/import/nsight/nsight_trace.h"
#include "client/import/trace/trace_layout.h"
#include "tracer/launchers/launchers.h"

namespace planetrace {

// By process.
struct NsightRankClues {
  launchers::Launch launch;
  absl::flat_hash_map<int, int32_t> of_mpi;
  absl::flat_hash_map<int, NcclPlace> of_nccl;
};

// Nothing else of the environment is kept, since it may hold secrets.
NsightRankClues ReadNsightRankClues(NsightTrace& trace);

// `windows` are all those of one export.
void AssignNsightRanks(const NsightRankClues& clues, std::vector<TraceWindow>& windows);

}  // namespace planetrace
