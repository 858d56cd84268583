// What a simulated job is: its layout, its noise and its faults. A seed decides all of it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace planetrace::simulator {

inline constexpr int kRanksPerHost = 8;
// The job runs this many steps before the first that is recorded whole.
inline constexpr int kStepsBefore = 2;

enum class FaultType {
  kSlowGpu,
  kSlowCode,
  kSlowLoader,
  kHotHost,   // All its GPUs are slow.
  kBusyHost,  // Its ranks wait for cores.
  kHeavyStage,
  kUnevenSequences,
  kGcPauses,
  kPeriodicStall,
  kSharedStall,  // Periodic too, and on all ranks.
  kSingleStall,
  kSlowLink,
  // The rest end the job, in the step after the last whole one.
  kAbsent,
  kMismatch,
  kDeadlock,
  kStalled,
  kDeath,
};

struct Fault {
  FaultType type = FaultType::kSlowGpu;
  int rank = 0;     // It also stands for its host, stage or group.
  double size = 0;  // The time that it adds, as a share of what it slows.
  int variant = 0;  // Chooses among the forms of a mismatch or a death.
  // It strikes in every `period`th step of these.
  int first_step = 0;
  int last_step = INT32_MAX;
  int period = 1;
  bool is_mended = false;

  bool is_fatal() const { return type >= FaultType::kAbsent; }
  bool StrikesIn(int step) const {
    return !is_mended && step >= first_step && step <= last_step &&
           (step - first_step) % period == 0;
  }
};

enum class Gradients {
  kBuckets,  // All-reduces that overlap the backward pass, as in DDP.
  kSharded,  // All-gathers and reduce-scatters, as in FSDP.
  kAtEnd,    // One all-reduce after the backward pass.
};

// A rank's place along each axis of parallelism.
struct Place {
  int shard = 0;
  int replica = 0;
  int stage = 0;
};

struct Plan {
  int64_t seed = 0;
  int ranks = 0;
  int shards = 1;    // Tensor parallelism.
  int replicas = 1;  // Data parallelism.
  int stages = 1;
  int experts = 1;  // This many replicas exchange tokens.
  bool stages_are_outermost = true;
  int microbatches = 1;
  int layers = 1;  // Of each stage.
  Gradients gradients = Gradients::kBuckets;
  // A send and a receive between two stages are one blocking operation, as in Megatron-LM.
  // Otherwise each direction has a communicator of its own, and sends do not block.
  bool fuses_transfers = true;
  bool reduces_metrics = false;  // Each step ends with a small group's all-reduce and the world's.
  bool has_gpu = true;           // Otherwise the host computes, and gloo communicates.
  bool runs_ahead = false;       // The host waits for the step before, not for this one.
  bool marks_steps = false;      // Otherwise a step ends with the optimizer.
  bool has_helper_threads = false;  // Those of PyTorch and CUDA, which only wait.

  int steps = 0;  // Those that are recorded whole.
  int steps_after = 3;
  int first_step_number = 0;
  bool is_captured_late = false;  // The capture begins when the job already hangs.
  double compute_ns = 0;          // Of one rank in one step.
  double gradient_share = 0;      // The gradients' transfer time, over `compute_ns`.
  double jitter = 0;              // Of each kernel.
  double spread = 0;              // Each rank is steadily faster or slower by up to this.
  double clock_error_ns = 0;      // Each host is off by up to this.
  bool knows_clock_bound = true;
  std::vector<Fault> faults;

  int last_step() const { return kStepsBefore + steps - 1; }
  Place PlaceOf(int rank) const;
  int RankAt(const Place& place) const;
  // The ranks with which this one reduces its metrics first.
  std::vector<int> NeighboursOf(int rank) const;
  // The rank that a fault of the type kGcPauses pauses in a step.
  int PausedIn(int step) const;
  const Fault* Fatal() const;
  std::string Describe() const;
};

// Without `ranks`, which is a number of whole hosts, the seed chooses the size too.
Plan DrawPlan(int64_t seed, std::optional<int> ranks = std::nullopt);
// The seed chooses the rest of it, such as the steps in which it strikes.
Fault FaultOn(const Plan& plan, FaultType type, int rank);

}  // namespace planetrace::simulator
