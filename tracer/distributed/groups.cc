#include "tracer/distributed/groups.h"

#include <cstdio>
#include <cstdlib>

#include "tracer/abi/rank_list.h"
#include "tracer/agent/events.h"
#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

constexpr size_t kMaxTorchGroups = 1024;

TorchGroup* torch_groups;  // Mapped for the first group. Pages that no entry uses cost nothing.
std::atomic<size_t> torch_groups_used;
std::atomic<bool> has_unlisted_torch_groups;

// FNV-1a. A name alone would not do: the groups that one split makes may share theirs. The top bit
// is left clear for readers that know only signed numbers.
uint64_t IdOfGroup(const NewTorchGroup& group) {
  uint64_t hash = 0xcbf29ce484222325;
  const auto mix = [&](uint64_t value) { hash = (hash ^ value) * 0x100000001b3; };
  for (const char letter : group.name) mix(static_cast<unsigned char>(letter));
  for (const int member : group.members) mix(static_cast<uint64_t>(member) + 256);
  return hash >> 1 | uint64_t{1} << 62;
}

TorchGroup* FreeGroupEntry() {
  for (TorchGroup& group : AllTorchGroups()) {
    if (group.id == 0) return &group;
  }
  if (torch_groups == nullptr) {
    torch_groups = static_cast<TorchGroup*>(MapPrivate(kMaxTorchGroups * sizeof(TorchGroup)));
  }
  if (torch_groups == nullptr || torch_groups_used == kMaxTorchGroups) return nullptr;
  return &torch_groups[torch_groups_used++];
}

}  // namespace

planetrace_arg* TorchGroup::AppendNameAndMembers(planetrace_arg* args) const {
  if (name[0] != '\0') *args++ = TextArg("group", name);
  if (members[0] != '\0') *args++ = TextArg("group_ranks", members);
  return args;
}

planetrace_arg* TorchGroup::AppendIdentity(planetrace_arg* args) const {
  *args++ = UintArg("comm_id", id);
  *args++ = IntArg("comm_rank", rank);
  *args++ = IntArg("comm_size", size);
  return AppendNameAndMembers(args);
}

void AddTorchGroup(const NewTorchGroup& added) {
  const uint64_t id = IdOfGroup(added);
  if (TorchGroup* known = FindTorchGroup(added.process_group)) {
    if (known->id == id && known->gloo_backend == added.gloo_backend) return;
    RemoveTorchGroup(*known);
  }
  TorchGroup* group = FreeGroupEntry();
  if (group == nullptr) {
    has_unlisted_torch_groups = true;
    return;
  }
  group->rank = added.rank;
  group->size = static_cast<int>(added.members.size());
  snprintf(group->name, sizeof group->name, "%.*s", static_cast<int>(added.name.size()),
           added.name.data());
  const std::span text(group->members, sizeof group->members - 1);
  group->members[abi::FormatRankList(added.members, text).size()] = '\0';
  group->last_entered = 0;
  group->last_finished = 0;
  group->has_received_from_any = false;
  group->recorded_ms = 0;
  free(group->transfer_counts);
  const size_t counts = added.gloo_backend != nullptr ? 2 * added.members.size() : 0;
  group->transfer_counts = static_cast<std::atomic<uint64_t>*>(
      counts == 0 ? nullptr : calloc(counts, sizeof *group->transfer_counts));
  // Readers find it by these three, so they come last.
  group->id = id;
  group->process_group = added.process_group;
  group->gloo_backend = added.gloo_backend;
}

void RemoveTorchGroup(TorchGroup& group) {
  group.gloo_backend = nullptr;
  group.process_group = nullptr;
  group.id = 0;
}

bool HasUnlistedTorchGroups() { return has_unlisted_torch_groups; }

std::span<TorchGroup> AllTorchGroups() {
  const size_t used = torch_groups_used;
  return used == 0 ? std::span<TorchGroup>() : std::span(torch_groups, used);
}

TorchGroup* FindTorchGroup(const void* process_group) {
  for (TorchGroup& group : AllTorchGroups()) {
    if (group.process_group == process_group) return &group;
  }
  return nullptr;
}

TorchGroup* FindGroupOfGlooBackend(const void* backend) {
  for (TorchGroup& group : AllTorchGroups()) {
    if (group.gloo_backend == backend) return &group;
  }
  return nullptr;
}

void ForgetTorchGroupsAfterFork() {
  torch_groups_used = 0;
  torch_groups = nullptr;
  has_unlisted_torch_groups = false;
}

}  // namespace planetrace::agent
