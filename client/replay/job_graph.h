// The model behind every finding about a slow job.
//
// A rank either works or waits for communication. Its work is measured on its own clock, so neither
// the error of a clock nor another rank's delay can make it look slow. The ranks are tied together
// by three rules:
//
//   1. A rank does its work, and enters its calls, in the order in which it was seen to.
//   2. A collective, or a send with its receive, is a meeting. A member leaves it a transfer time
//      after the last of those that it waits for has entered.
//   3. A call that ended while the rank went on working holds it up no sooner than the end of the
//      step. A receive does so from the rank's next piece of work on.
//
// A replay works out the step time from these rules. With the measured times it gives the measured
// step time back. With one part made ideal it gives the step time of the mended job, and the ratio
// of the two is that part's speedup. In this step, `=` is work, `.` waiting and `t` transfer:
//
//              measured, 10 ms           rank 1 at its peers' pace, 6 ms
//     rank 0   ====....tt                ====tt
//     rank 1   ========tt                ====tt        speedup 10 / 6
//     rank 2   ===.....tt                ===.tt
//
// Making rank 0 ideal, though it waits for half of the step, gives nothing back.
//
// Where the recording does not show who waits for whom, the ranks are taken to meet once, at the
// end of each step. client/diagnose/slow_job/slow_job.h says which parts are tried, and when a gain
// counts.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "client/replay/lane_clocks.h"
#include "proto/scan/profile.h"

namespace planetrace::report {

inline constexpr int kNone = -1;

// A lane's work is cut into segments wherever it enters a call or ends a step. This locates some
// that follow each other in Times::work_ns.
struct Segments {
  int first_segment = 0;
  int segments = 0;
};

// The work between entering one call and entering the next.
struct Stretch : Segments {
  // The name of the second call, and how many of that name came before it in its iteration. Peers
  // do the same work at the same place, even if their hosts end steps at other moments.
  using Place = std::pair<NameId, int>;

  Place place;
};

// One rank's part in one step. It takes in the time since the step before, if that was recorded.
struct RankStep : Interval, Segments {
  int lane = 0;
  int index = 0;  // Counts the job's steps from 0, alike on all ranks.
  int step =
      kNone;  // In the process's steps. Without any, a collective that repeats sets the pace.
  int64_t number = 0;  // As the user knows it.
  int calls = 0;
  // Calls seem to be missing from it, so some of what looks like work may be waiting.
  bool has_gaps = false;
  int end_node = kNone;
};

// One process of the job.
struct Lane {
  int process = 0;
  int role = 0;  // In JobGraph::roles.
  std::vector<RankStep> steps;
  std::vector<Stretch> stretches;  // The whole ones.
  int start_node = kNone;
  Folding folding;  // Only in a graph that is folded.
};

// Lanes that do the same work: all of the job's, or those of one stage of a pipeline.
struct Role {
  int stage = kNone;  // Unless it is known which stage it is.
  std::vector<int> lanes;
};

// One lane's part in a meeting.
struct Call {
  const Collective* event = nullptr;  // Null for the meeting that stands in at the end of a step.
  int lane = 0;
  int meeting = kNone;     // Unless no partner was recorded.
  int awaited = 0;         // How many of the meeting's calls it waits for, from the first.
  int64_t wait_ps = 0;     // Until the last of those entered.
  int64_t end_ps = 0;      // A host thread may notice that only later.
  int64_t blocked_ps = 0;  // For how long before its end the lane did no work.
  bool is_hidden = false;  // It ended while the lane was working.
};

struct Meeting {
  std::vector<int> calls;  // In the order in which they entered.
  bool is_transfer = false;
  bool has_root = false;  // As in Matches::Match.
};

// What a replay can be given.
struct Times {
  std::vector<double> work_ns;      // By segment.
  std::vector<double> transfer_ns;  // By call.

  std::span<double> WorkOf(const Segments& part) {
    return std::span(work_ns).subspan(part.first_segment, part.segments);
  }
  std::span<const double> WorkOf(const Segments& part) const {
    return std::span(work_ns).subspan(part.first_segment, part.segments);
  }
  double TotalOf(const Segments& part) const;
};

// A moment of the replay. It comes when both of the nodes before it allow.
struct ReplayNode {
  int after_work = kNone;  // It follows this node by a share of a segment's work,
  int segment = kNone;
  float share = 0;
  int after_transfer = kNone;  // and this one by a call's transfer time.
  int call = kNone;
  int64_t measured_ps = 0;
};

struct JobGraph {
  // What shows how the ranks wait for each other.
  enum class Basis {
    kMeetings,
    kWaits,    // They are seen to wait, but mostly not for whom.
    kEntries,  // Collectives have no recorded end, as NCCL's have none in a history.
    kSteps,    // They show no collectives.
  };

  Basis basis = Basis::kMeetings;
  bool has_unseen_ranks = false;  // Some of the job's ranks are not among the lanes.
  // It rests on how long each rank waited in each step: see proto/scan/call_folding.h.
  bool is_folded = false;
  int step_count = 0;
  std::vector<Lane> lanes;
  std::vector<Role> roles;
  std::vector<Call> calls;
  std::deque<Collective> inferred;  // The events of the last calls, which were not recorded.
  std::vector<Meeting> meetings;
  std::vector<ReplayNode> nodes;
  std::vector<int> order;  // Each node comes after those that it follows.
  LaneClocks clocks;
  Times measured;

  // Those that were not inferred, in the order of their lanes. Once a graph is built, only the
  // basis kMeetings still has them.
  std::span<const Call> RecordedCalls() const {
    return std::span(calls).first(calls.size() - inferred.size());
  }
  // When a call began and ended, on the common clock.
  Interval AlignedOf(int call) const { return clocks.Align(calls[call].lane, *calls[call].event); }
};

// Those of one lane, among calls that are in the order of their lanes.
std::span<const Call> CallsOfLane(std::span<const Call> calls, int lane);

// Before this time, some rank's list lacks collectives, or there are too many to replay each. It is
// INT64_MIN if all can be.
int64_t FoldedUntilPs(const Profile& profile, const Job& job);

// Of the job's steps that lie in `time`. It has no lanes if there are none. It is folded if `time`
// begins before FoldedUntilPs.
JobGraph BuildJobGraph(const Profile& profile, const Job& job, const Interval& time);

}  // namespace planetrace::report
