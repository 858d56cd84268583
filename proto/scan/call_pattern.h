// What repeats in one process's collectives, sends and receives.
#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "proto/scan/profile.h"

namespace planetrace::report {

enum class Direction { kCollective, kSend, kReceive, kBoth };

// Remembers what each name of a call says, since working that out is slow.
class Directions {
 public:
  explicit Directions(const Names& names) : names_(names) {}
  Direction Of(const Collective& event);

 private:
  const Names& names_;
  absl::flat_hash_map<NameId, Direction> known_;
};

// When the collective that the process runs least often ended, in order. Empty if none repeats.
std::vector<int64_t> EndsOfRarestCollective(const Profile& profile, const ProcessProfile& process);

// The times between which the process's transfers repeat. A collective that comes once in a step
// shows them best, since a host may begin its next step while the GPU is in the middle of the last.
std::vector<int64_t> IterationEnds(const Profile& profile, const ProcessProfile& process);

// `calls` are one process's, by start. `partner_of(i)` numbers whoever is at the other end of the
// send or receive calls[i], or is CallHabits::kNobody.
CallHabits HabitsOf(std::span<const Collective* const> calls,
                    const std::vector<int64_t>& iteration_ends_ps, Directions& directions,
                    absl::FunctionRef<int(size_t)> partner_of);

}  // namespace planetrace::report
