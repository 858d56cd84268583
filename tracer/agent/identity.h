// What this process knows of its rank and its job. The daemon decides what that makes it, since a
// helper inherits the variables of its rank (server/agents/process_tree.h).
#pragma once

#include <string_view>

#include "tracer/abi/messages.h"

namespace planetrace::agent {

// These four read the environment. Call them only where the job cannot be in setenv.
void ReadIdentityFromEnvironment();
// For a program that is never a rank, whatever variables it was started with.
void DisownLaunch();
// Where the framework's ranks are about to meet: "host:port" or a URL.
void SetRendezvous(std::string_view rendezvous);
// The rank that the job's framework has, which wins over any variable.
void SetFrameworkRank(int rank, int world_size);

// NCCL's, for a process that has no other. The largest group that it joins counts.
void SuggestRank(int rank, int world_size);

// Whether the job has set a new rank since the last call.
bool TakeRankChange();

// For the control thread. The version rises with each change.
uint32_t IdentityVersion();
void AddIdentity(abi::Message& message);
void MarkIdentitySent(uint32_t version);
bool IdentityWasSent();

// For a process that exits in mid-capture: waits a moment if the daemon has not heard its rank.
void AwaitIdentitySent();
void ResetIdentityAfterFork();

}  // namespace planetrace::agent
