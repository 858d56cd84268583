// All that one pass over a session keeps. Every view is made from it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "client/scan/tree.h"
#include "proto/analysis/durations.h"
#include "proto/analysis/names.h"
#include "proto/base/contract.h"

namespace planetrace::report {

struct Interval {
  int64_t start_ps = 0;
  int64_t end_ps = 0;

  int64_t ps() const { return end_ps - start_ps; }
  int64_t OverlapPs(int64_t other_start_ps, int64_t other_end_ps) const {
    return std::max<int64_t>(0,
                             std::min(end_ps, other_end_ps) - std::max(start_ps, other_start_ps));
  }
};

struct Step : Interval {
  int64_t number = 0;
  int64_t collective_ps = 0;  // While one of the process's collectives was under way.

  int64_t work_ps() const { return ps() - collective_ps; }
};

// One process's part in a collective.
struct Collective : Interval {
  static constexpr int64_t kNoSequence = -1;

  int64_t sequence = kNoSequence;
  uint64_t communicator = 0;
  NameId name = kNoName;
  int32_t device = -1;  // Which of the process's GPUs, or -1 for the host.
};

// One process's use of one GPU. Each union takes in the one before it.
struct GpuUse {
  IntervalUnion compute;
  IntervalUnion compute_or_communication;
  IntervalUnion busy;
  Interval active{INT64_MAX, 0};  // From its first event to the end of its last.
  std::string name;
  bool has_timed_work = false;  // At any time, selected or not.
  bool is_counted = false;      // In the shares of GPU time, for tables and findings alike.
};

// How long one GPU worked. Each time takes in the one before it.
struct GpuTimes {
  int64_t compute_ps = 0;
  int64_t compute_or_communication_ps = 0;
  int64_t busy_ps = 0;
};

// Where a stretch of one process's time went.
struct TimeUse {
  int64_t wall_ps = 0;
  int64_t loader_ps = 0;
  int64_t loader_calls = 0;
  absl::InlinedVector<GpuTimes, 8> gpus;  // It lacks those that were first seen later.

  GpuTimes OfGpu(size_t index) const { return index < gpus.size() ? gpus[index] : GpuTimes(); }
};

// How long some threads of one process spent in each node of a tree itself, longest first.
using SelfTimes = std::vector<std::pair<NodeId, int64_t>>;

// A Python call that is long enough to be a hang.
struct LongCall : Interval {
  static constexpr int64_t kMinPs = 500'000'000'000;

  NodeId node = kRoot;
};

// About what it costs the host to launch a kernel.
inline constexpr int64_t kLaunchCostPs = 10'000'000;

struct ProcessProfile {
  int host = 0;  // In Profile::hosts.
  int pid = 0;
  int rank = kNoRank;
  std::string role;   // Empty in a session that does not say, until jobs are assigned.
  int job = 0;        // In Profile::jobs.
  std::string label;  // "rank 3", or "node-1 pid 41".
  std::string status;
  bool is_imported = false;  // From the profile of another tool.
  uint64_t events = 0;
  uint64_t dropped = 0;
  Interval seen{INT64_MAX, 0};  // From its first event to the end of its last.
  int64_t unrecorded_ps = 0;    // Of that, what lies between a profiler's windows.

  Durations step_times;     // Of whole steps.
  std::vector<Step> steps;  // The first of them, by start.
  int64_t cut_step_ps = 0;
  bool steps_were_found = false;   // Then their numbers count from the window's start.
  bool runs_ahead_of_gpu = false;  // Then its steps end when their GPU work does.
  bool first_step_is_start_up = false;
  bool exits_after_steps = false;  // The capture holds its shutdown.

  // What shares are shares of: see training_time.h. These are empty without a whole step.
  Interval training;
  TimeUse in_training;
  NameId loader = kNoName;  // The call in which it waits for a batch.

  std::vector<Collective> collectives;  // By start.
  std::vector<Collective> phases;       // What steps are made of, kept if there are no collectives.
  Collective unfinished;                // The longest that was still open at the end.
  int64_t unfinished_members = 0;       // The size of its communicator, or 0 if not known.
  LongCall last_long_call;
  std::vector<GpuUse> gpus;
  int64_t kernels = 0;
  int64_t brief_launches =
      0;  // Kernels that were launched singly, and ran for less than that costs.

  // Of the threads that drive the job, and of its GPUs.
  SelfTimes code_times;
  SelfTimes scope_times;
  SelfTimes kernel_times;
  SelfTimes worker_times;  // The code_times of the rank's other processes, one after another.
};

using RankRange = std::pair<int, int>;  // The first and the last.

// Processes that work together. They are compared with no others.
struct Job {
  std::string name;
  std::string label;  // "job 2". Empty if there is no other job to tell it from.
  int64_t world_size = 0;
  std::vector<int> processes;  // All of them, in Profile::processes.
  std::vector<int> members;    // Those that are compared: its ranks, without their workers.
  std::vector<RankRange> uncaptured_ranks;
  bool is_whole = true;       // Every rank of its world is among its members.
  bool is_ambiguous = false;  // It is several jobs that cannot be told apart, so it has no members.
  bool is_pipeline = false;
};

struct HostProfile {
  std::string name;
  std::string status;
  std::string reason;
  int64_t clock_bound_ns = kUnknownBound;
};

struct Profile {
  std::string name;
  Interval window;  // From the session's origin.
  std::vector<HostProfile> hosts;
  std::vector<ProcessProfile> processes;  // By job, then by rank.
  std::vector<Job> jobs;
  std::vector<std::string> missing;
  std::vector<std::string> notes;

  Names names;
  Tree ops;
  Tree kernels;
  Tree scopes;
  Tree code;
  Durations step_times;
  MemoryBudget step_budget;

  std::array<Tree*, 4> trees() { return {&ops, &kernels, &scopes, &code}; }

  // A node's name as shown.
  std::string LabelOf(const Node& node) const {
    return node.kind == Kind::kGradient ? names[node.name] + " (gradient)" : names[node.name];
  }
};

}  // namespace planetrace::report
