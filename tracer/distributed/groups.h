// The process groups of torch.distributed that this process belongs to.
//
// Only a thread that holds the GIL adds or removes one. Any thread may read them, with no lock: an
// entry's memory is never given back, and is reused only once the job has destroyed its group.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <string_view>

#include "planetrace/planetrace.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

struct TorchGroup {
  // Appends the stats `group` and `group_ranks`, where they are known. Returns the new end.
  planetrace_arg* AppendNameAndMembers(planetrace_arg* args) const;
  // Appends those, and `comm_id`, `comm_rank` and `comm_size`.
  planetrace_arg* AppendIdentity(planetrace_arg* args) const;

  std::atomic<uint64_t> id;  // The same in every member. It is 0 in a free entry.
  // The job's c10d::ProcessGroup and c10d::ProcessGroupGloo. These are compared and never followed.
  std::atomic<const void*> process_group;
  std::atomic<const void*> gloo_backend;  // Null if it has none, or no longer.
  int rank;                               // This process's, within the group.
  int size;
  char name[96];
  char members[1024];  // Empty if they do not fit.

  // Sequence numbers of its collectives on gloo, which count from 1.
  std::atomic<uint64_t> last_entered;
  std::atomic<uint64_t> last_finished;
  // How many sends to each member there have been, followed by the receives from each. May be null.
  std::atomic<uint64_t>* transfer_counts;
  // After a receive from any member, nothing says which send a later receive pairs with.
  std::atomic<bool> has_received_from_any;
  // When the latest record that names it was written, as NowMs counts.
  std::atomic<int64_t> recorded_ms;
};

// A reference to a group that is kept for long, and so may outlive it.
struct TorchGroupHandle {
  static TorchGroupHandle Of(TorchGroup* group) { return {group, group ? group->id.load() : 0}; }
  // Null if there is none, or it has been removed.
  TorchGroup* Get() const { return entry != nullptr && entry->id == id ? entry : nullptr; }

  TorchGroup* entry;
  uint64_t id;
};

struct NewTorchGroup {
  const void* process_group;
  const void* gloo_backend;
  std::string_view name;
  std::span<const int> members;  // Their ranks in the job, by their ranks in the group.
  int rank;
};

// Replaces what was known of that object, unless it is the same group still. With no room left the
// group stays unknown, and HasUnlistedTorchGroups says so.
void AddTorchGroup(const NewTorchGroup& added);
void RemoveTorchGroup(TorchGroup& group);
bool HasUnlistedTorchGroups();

// Free entries are among them.
std::span<TorchGroup> AllTorchGroups();
// These return null for an object that is not known.
TorchGroup* FindTorchGroup(const void* process_group);
TorchGroup* FindGroupOfGlooBackend(const void* backend);

// A forked child cannot use its parent's groups.
void ForgetTorchGroupsAfterFork();

}  // namespace planetrace::agent

#pragma GCC visibility pop
