// The graph of who waits for whom, which hangs.h describes.
//
// A meeting waits for a member on the first of these grounds that it has:
//
//   1. The member has called something else under the same sequence number.
//   2. Its count in that communicator is behind, or it has posted no receive for a send. NCCL's
//      plugin shows no ends, so there a rank is taken to wait in the first collective that it has
//      queued and another has not.
//   3. It has the meeting queued behind an older one. Only a rank's oldest is followed in this way.
//   4. No rank is behind, but it has queued its calls in another order: see crossed_queues.h.
//   5. Nothing shows where it is. Then it is only a suspect.
//
// A rank whose oldest collective the others have finished waits for nobody, whatever it has queued
// since: that is how a GPU that has stopped looks.
#pragma once

#include <vector>

#include "client/diagnose/hangs/members.h"

namespace planetrace::report::hang {

// Members are given by their index in Standing::members.
struct Meeting {
  enum class Basis : uint8_t {
    kOpen,    // Its members show it as open.
    kQueued,  // They have queued it, and may also wait in transfers that nothing shows.
    kStacks,  // Their stacks show a wait for peers, and no more. They do not point to it.
  };

  Collective call;  // As the first that waits has it.
  Basis basis = Basis::kOpen;
  std::vector<int> waiting;
  std::vector<int> awaited;
  std::vector<int> suspects;
  int unseen = 0;       // Members that were not captured.
  int64_t wait_ps = 0;  // The median of those that wait.
};

struct WaitGraph : Standing {
  std::vector<Meeting> meetings;
  // Each has a meeting for every way in which one collective was called, the commonest first.
  std::vector<std::vector<int>> mismatches;
  bool has_one_communicator = false;
  bool rests_on_order = false;  // Its meetings are those of FindCrossedQueues.
};

WaitGraph BuildWaitGraph(const Profile& profile, const Job& job);

}  // namespace planetrace::report::hang
