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
};

Communicator* CreateCommunicator(const std::string& name, uint64_t id, int rank, int ranks);
void DestroyCommunicator(Communicator* communicator);

// The operations of a group are launched at its end, as one kernel for each communicator.
void GroupStart();
void GroupEnd();
void Enqueue(Communicator* communicator, const Operation& operation);
// As in the real one, it is a group of sends and receives.
void EnqueueAllToAll(Communicator* communicator, Operation operation);

}  // namespace fakes::nccl

#endif  // TESTS_FAKES_NCCL_NCCL_H_
