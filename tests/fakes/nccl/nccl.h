// What the stand-in NCCL offers to jobs. No data moves: each process plays its rank alone.

#ifndef TESTS_FAKES_NCCL_NCCL_H_
#define TESTS_FAKES_NCCL_NCCL_H_

#include <cstdint>
#include <string>

#include "tests/fakes/cuda/driver.h"

namespace fakes::nccl {

struct Communicator;

struct Operation {
  std::string function;  // As NCCL spells it: AllReduce, Send...
  std::string datatype;  // ncclFloat32...
  uint64_t count = 0;
  int root_or_peer = 0;
  uint64_t duration_ns = 0;
  Stream* stream = nullptr;
  bool is_symmetric = false;  // Its kernel has no channels, and counts no work.
};

Communicator* CreateCommunicator(const std::string& name, uint64_t id, int rank, int ranks);
// Waits for its work. Where the real one would wait for ever, this reports a misuse.
void DestroyCommunicator(Communicator* communicator);
// Its unfinished work gets no more events.
void AbortCommunicator(Communicator* communicator);
// Returns once the work so far has had all its events.
void AwaitEvents(Communicator* communicator);

// One mask serves all communicators. It reads 0 when there is no plugin.
int ActivationMask();

// The operations of a group are launched at its end, as one kernel for each communicator.
void GroupStart();
void GroupEnd();
void Enqueue(Communicator* communicator, const Operation& operation);
// As in the real one, it is a group of sends and receives.
void EnqueueAllToAll(Communicator* communicator, Operation operation);

}  // namespace fakes::nccl

#endif  // TESTS_FAKES_NCCL_NCCL_H_
