// All that one pass over a session keeps. Every view is made from it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "proto/analysis/process_summary.h"
#include "proto/base/contract.h"
#include "proto/scan/code_ranks.h"
#include "proto/scan/fault_tally.h"
#include "proto/scan/overlaps.h"
#include "proto/scan/own_cost_figures.h"
#include "proto/scan/process_signs.h"
#include "proto/scan/sampled_stacks.h"
#include "proto/scan/thread_timeline.h"
#include "proto/scan/tree.h"
#include "proto/session.pb.h"

namespace planetrace::report {

// One process's use of one GPU. Each union of intervals includes the one before it.
struct GpuUse {
  IntervalUnion compute;
  IntervalUnion compute_or_communication;
  IntervalUnion busy;
  Interval active{INT64_MAX, 0};  // From its first event to the end of its last.
  Overlaps overlaps;
  std::string name;
  bool has_timed_work = false;  // At any time, selected or not.
  bool is_counted = false;      // In the shares of GPU time, for tables and findings alike.
};

// How long one GPU worked. Each time includes the one before it.
struct GpuTimes {
  int64_t compute_ps = 0;
  int64_t compute_or_communication_ps = 0;
  int64_t busy_ps = 0;
};

// Where a stretch of one process's time went.
struct TimeUse {
  int64_t wall_ps = 0;
  int64_t history_ps = 0;  // The part of it that comes from the history, which does not see GPUs.
  int64_t loader_ps = 0;
  int64_t loader_calls = 0;
  absl::InlinedVector<GpuTimes, 8> gpus;  // GPUs that were first seen later are missing.

  int64_t gpu_wall_ps() const { return wall_ps - history_ps; }
  GpuTimes OfGpu(size_t index) const { return index < gpus.size() ? gpus[index] : GpuTimes(); }
};

// The self time that some threads of one process spent in each node of a tree, longest first.
using SelfTimes = std::vector<std::pair<NodeId, int64_t>>;

// A call that is long enough to be a hang. It is timed, or samples kept finding the thread in it.
struct LongCall : Interval {
  static constexpr int64_t kMinPs = 500'000'000'000;
  // Whether samples show it waiting for a GPU or for other ranks, below its last Python frame.
  enum class Wait : uint8_t { kNotShown, kPossible, kShown };

  NodeId node = kRoot;
  Wait wait = Wait::kNotShown;
};

// About what it costs the host to launch a kernel.
inline constexpr int64_t kLaunchCostPs = 10'000'000;

// Of a process that has ended, or has raised the exception that will end it.
struct Ending {
  struct Fault {
    std::string text;
    int64_t time_ps = 0;
  };

  v1::Process record;
  int64_t time_ps = 0;               // Of the exception, or else of the end.
  std::vector<Fault> faults_before;  // The last few of its host, if it failed.
};

// What a process's calls say about its place in the job.
struct CallHabits {
  static constexpr int kNobody = -1;

  int upstream = kNobody;  // The partner one pipeline stage earlier.
  bool has_partners = false;
  int transfers_in_step = 0;
  NameId first_transfer = kNoName;
  uint64_t main_communicator = 0;  // The one that carries the most in collectives.
};

// What stands in for the collectives that did not fit into a process's list: see call_folding.h.
struct Folding {
  // Calls that are alike in their communicator, name, peer and size.
  struct Repeated {
    Collective shortest;  // It waited least for others, so it is nearest to the transfer alone.
    int64_t count = 0;
  };

  int64_t until_ps = 0;            // The list has all that began from then on.
  std::vector<int64_t> waited_ps;  // In each step, and the time between it and the one before.
  CallHabits habits;
  Collective first_receive;        // One from the upstream partner, if there is one.
  std::vector<Repeated> heaviest;  // The few kinds that move the most bytes.
};

struct ProcessProfile : analysis::ProcessSummary {
  int host = 0;  // In Profile::hosts.
  int pid = 0;
  int rank = kNoRank;
  std::string role;       // Empty in a session that does not say, until jobs are assigned.
  bool no_agent = false;  // It has samples and nothing else.
  int job = 0;            // In Profile::jobs.
  std::string label;      // "rank 3", or "node-1 pid 41".
  std::string status;
  bool is_imported = false;  // From the profile of another tool.
  // It comes from a daemon's summary. Its threads and self times are then coarse, and the profile's
  // trees and samples do not count it.
  bool is_summary = false;
  bool shows_gpu = false;  // Something shows that it uses one, though there may be no kernels.
  uint64_t events = 0;
  uint64_t dropped = 0;
  uint64_t samples = 0;
  double sample_period_ns = 0;  // 0 if it has no samples.
  Interval seen{INT64_MAX, 0};  // From its first event to the end of its last.
  int64_t unrecorded_ps = 0;    // Of that, what lies between a profiler's windows.
  std::shared_ptr<Ending> ending;
  StackId last_stack = kNoStack;  // These two are of the last sample of its main thread.
  int64_t last_sample_ps = 0;
  // Its selected time up to here comes from the history, which has no kernels, operators or calls.
  // It is 0 if none does.
  int64_t history_until_ps = 0;

  // The time that a report's percentages refer to: see training_time.h. These two are empty if the
  // process has no whole step.
  Interval training;
  TimeUse in_training;
  NameId loader = kNoName;  // The call in which it waits for a batch.

  // The calls and scopes directly inside its steps. They are kept only if it shows no collectives,
  // since one of them may then be where the ranks wait for each other.
  std::vector<Collective> phases;
  std::optional<Folding> folding;
  LongCall last_long_call;
  std::vector<GpuUse> gpus;
  int64_t kernels = 0;
  // Kernels that were launched one by one, and ran for less time than a launch costs.
  int64_t brief_launches = 0;

  // Of the threads that drive the job, and of its GPUs.
  SelfTimes code_times;
  SelfTimes scope_times;
  SelfTimes kernel_times;
  SelfTimes worker_times;  // The code_times of the rank's other processes, one after another.
  // How long they waited for the GIL, by what the thread that held it was running.
  SelfTimes gil_holder_times;
  bool code_is_sampled = false;  // They have no timed calls, so code_times is from samples.

  std::vector<ThreadTimeline> threads;
  ProcessSigns signs;
  OwnCost own_cost;
};

// Processes that work together. They are compared with no others.
struct Job {
  std::string name;         // Unique in the profile.
  std::string shared_name;  // Its name before it was made unique, as for each life of a job.
  std::string label;        // "job 2". Empty if there is no other job to tell it from.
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
  // All times in picoseconds count from this long after the session's origin. It is 0 unless the
  // session is longer than one timeline, and a later part of it is selected.
  int64_t skipped_ns = 0;
  Interval window;
  bool is_all_history = false;  // Nothing in the window comes from an ordinary capture.
  std::vector<HostProfile> hosts;
  std::vector<ProcessProfile> processes;  // By job, then by rank.
  std::vector<Job> jobs;
  FaultTally faults;
  std::vector<std::string> missing;
  std::vector<std::string> notes;

  Names names;
  Tree ops;
  Tree kernels;
  Tree scopes;
  Tree code;
  SampledStacks samples;
  CodeRanks code_ranks;
  size_t idle_threads = 0;  // They are left out of the three above.
  Durations step_times;
  MemoryBudget step_budget;
  // The processes with summaries whose detail a diagnosis has missed, the most needed first.
  mutable std::vector<int> missed_detail;

  // Call it before comparing a process's threads or self times with those of others.
  void NeedDetailOf(int process) const {
    if (processes[process].is_summary) missed_detail.push_back(process);
  }

  std::array<Tree*, 4> trees() { return {&ops, &kernels, &scopes, &code}; }

  bool HasStacks() const { return code.HasCalls() || !samples.times().empty(); }

  // A time as the user is told it.
  double SinceOriginNs(int64_t time_ps) const {
    return static_cast<double>(skipped_ns) + ToNs(time_ps);
  }

  // A node's name as shown.
  std::string LabelOf(const Node& node) const {
    return node.kind == Kind::kGradient ? names[node.name] + " (gradient)" : names[node.name];
  }
};

}  // namespace planetrace::report
