// How far each rank of a job has come at the moment that is judged, and what pause is usual for it.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "client/diagnose/hangs/places.h"

namespace planetrace::report::hang {

using analysis::OpenCollective;

struct Member {
  int process = 0;  // In Profile::processes.
  // Since it last ended a step, or entered or finished a collective. It may exceed the capture.
  int64_t still_ps = 0;
  bool is_still = false;
  bool has_exited = false;
  // For how long nothing has come from it, as from a process that is stopped. Else 0.
  int64_t silent_ps = 0;
  bool host_is_silent = false;     // Nor from any other process of the job there, or its daemon.
  bool has_fallen_behind = false;  // Its peers have finished the oldest of `open`.
  Place place;
  // What it may be waiting in, the oldest first. Empty unless it is still.
  std::vector<OpenCollective> open;
  std::vector<int> meetings;  // In WaitGraph::meetings.
};

// How long a wait must have lasted to be a hang.
//
// It is twice the longest pause that the job has come back from, so that a checkpoint like the
// earlier ones is none. Start-up and steps that compiled set no example. It is also at least two
// seconds, or most of a capture that is shorter.
struct Patience {
  int64_t ps = 0;
  bool knows_steps = false;  // The capture has whole steps to go by.

  // A first checkpoint, an evaluation or a compilation has no example, but shows in the stack.
  int64_t ForWork() const { return std::max(ps, 30 * kSecondPs); }
  int64_t ForCompilation() const { return std::max(ps, 600 * kSecondPs); }
  // With no steps and no collectives to go by, a wait for the GPU may be part of one long step.
  int64_t ForStacksAlone() const { return knows_steps ? ps : std::max(ps, 10 * kSecondPs); }
};

// A job at the end of the capture, or at the first death of a rank.
struct Standing {
  int64_t now_ps = 0;
  bool ends_in_death = false;
  // It is from the dumps of a flight recorder. Those are written when a job has timed out, and do
  // not say when that was.
  bool is_dump = false;
  std::vector<Member> members;  // The ranks that have any data, or else the processes with steps.
  Patience patience;
};

Standing StandingOf(const Profile& profile, const Job& job);

// The end of the process's last whole step, even if that did not fit into its list. There is none
// if it made no step, or nothing says when.
std::optional<int64_t> LastStepEndPs(const ProcessProfile& process);

// The rank itself and its workers. With no rank, all of the job that have none.
std::span<const int> ProcessesOfRank(const Profile& profile, const Job& job, int rank);

bool IsTransfer(const Profile& profile, const Collective& item);

}  // namespace planetrace::report::hang
