// Records the sends and receives that NCCL runs as one kernel.
//
// NCCL reports an all-to-all, its own or a framework's, only as the sends and receives that it is
// made of. Whether they make one shows only after the last of them, and decides what the kernel is
// labelled with. So the first transfer is held back until then.
#pragma once

#include <cstdint>

#include "tracer/nccl/collective_record.h"

namespace planetrace::agent {

struct Transfer {
  bool is_send;
  int peer;
  uint64_t bytes;
  const char* data_type;  // One of NCCL's constants, or null.
  uint64_t communicator_id;
  int rank;
};

void RecordTransfer(const Communicator& communicator, const Transfer& transfer,
                    KernelLaunch launch);

// Starts as all zeros.
class TransferBatch {
 public:
  // `launch` counts only for the first transfer. `communicator` must live until Finish.
  void Add(const Communicator& communicator, const Transfer& transfer, KernelLaunch launch);
  // Records the first transfer, and the all-to-all if there is one.
  void Finish() const;

 private:
  bool IsAllToAll() const;

  const Communicator* communicator_;  // Null while the batch is empty.
  Transfer first_;
  KernelLaunch launch_;
  bool sends_to_itself_;
  uint64_t send_peers_;  // A bit for each peer, modulo 64.
  uint64_t receive_peers_;
  uint64_t bytes_sent_;
  bool mixes_types_;
};

}  // namespace planetrace::agent
