// Follows the wait graph to its ends, and decides which of them are hangs and who is at fault.
//
// A rank that points to no meeting may still be waiting, in something that we do not see. So of the
// ranks that others wait for, only the first of these kinds that has any is blamed:
//
//   1. The counts show it missing, and its stack shows no wait.
//   2. It is only a suspect, its stack shows no wait, and no more are like it than wait.
//   3. Its stack shows a wait, but it is in no collective, though all of those were captured.
//
// In a circle, a rank whose stack shows no wait has left its collective to run in the background.
// It is absent. For a true circle, see OutOfOrder in circles.h.
#pragma once

#include <vector>

#include "client/diagnose/hangs/wait_graph.h"

namespace planetrace::report::hang {

// Members are given by their index in Standing::members.
struct Hang {
  enum class Kind : uint8_t { kAbsent, kMismatch, kDeadlock, kStalled };

  Kind kind = Kind::kAbsent;
  std::vector<int> at_fault;
  std::vector<int> meetings;  // Where the paths end. There are none if the job has no collectives.
  std::vector<int> still;     // In that case, those that stand still.
};

struct Verdict {
  std::vector<Hang> hangs;
  Hang pause;  // Those that are absent, but not for long enough yet.
};

Verdict Judge(const Profile& profile, const Job& job, const WaitGraph& graph);

}  // namespace planetrace::report::hang
