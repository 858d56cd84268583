#include "tests/fleet/scenario.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "proto/base/status.h"
#include "tests/bench/scoreboard/simulator/endings.h"
#include "tests/bench/scoreboard/simulator/labels.h"
#include "tests/bench/scoreboard/simulator/training.h"

namespace planetrace::fleet {
namespace {

using simulator::FaultType;
using simulator::kRanksPerHost;
using simulator::kStepsBefore;
using simulator::Plan;

constexpr int kDefaultHosts = 4;
constexpr int kFewestSteps = 14;
constexpr int kMostSteps = 30'000;  // An operation has its step in 16 bits.
constexpr absl::Duration kStandstill = absl::Seconds(40);
// The rest of a healthy step is the pipeline's bubble, and communication.
constexpr double kComputeShare = 0.66;

// Enough to fill that time, for a job whose steps take at least `step_ns`.
int StepsIn(absl::Duration time, double step_ns) {
  return static_cast<int>(
      std::min<double>(std::ceil(absl::ToDoubleNanoseconds(time) / step_ns), kMostSteps));
}

absl::StatusOr<Plan> ChosenPlan(const Options& options) {
  const int hosts = options.hosts.value_or(kDefaultHosts);
  const double step_ns = absl::ToDoubleNanoseconds(options.step);
  Plan plan{.seed = options.seed,
            .ranks = hosts * kRanksPerHost,
            .shards = hosts < 4 ? 2 : 4,
            .stages = 2,
            .microbatches = 4,
            .layers = options.layers,
            .reduces_metrics = true,
            .has_gpu = !options.uses_gloo,
            .steps = std::max(kFewestSteps, StepsIn(options.history, step_ns)),
            .first_step_number = 1000,
            .compute_ns = kComputeShare * step_ns,
            .gradient_share = 0.15,
            .jitter = 0.015,
            .spread = 0.01};
  plan.replicas = plan.ranks / (plan.shards * plan.stages);
  if (!options.fault) return plan;

  const int rank = options.rank.value_or(plan.RankAt({.shard = 1, .replica = plan.replicas / 2}));
  if (rank < 0 || rank >= plan.ranks) {
    return absl::InvalidArgumentError(absl::StrCat("--rank must be from 0 to ", plan.ranks - 1));
  }
  if (options.fault == FaultType::kSlowLoader && plan.PlaceOf(rank).stage != 0) {
    return absl::InvalidArgumentError("only the first half of the ranks has a loader");
  }
  simulator::Fault& fault = plan.faults.emplace_back(FaultOn(plan, *options.fault, rank));
  // A GPU hides as much of its host's time as its own work takes.
  const bool is_hidden =
      plan.has_gpu && (fault.type == FaultType::kSlowCode || fault.type == FaultType::kSlowLoader ||
                       fault.type == FaultType::kBusyHost);
  fault.size = options.fault_size.value_or(is_hidden ? 1.5 : fault.size);
  return plan;
}

}  // namespace

absl::StatusOr<Scenario> Simulate(const Options& options) {
  if (options.step < absl::Milliseconds(10)) {
    return absl::InvalidArgumentError("--step must be at least 10ms");
  }
  Scenario scenario;
  Plan& plan = scenario.plan;
  if (options.is_drawn) {
    plan = simulator::DrawPlan(
        options.seed, options.hosts ? std::optional(*options.hosts * kRanksPerHost) : std::nullopt);
    scenario.labels = SizeAndLabelFaults(plan);
  } else {
    ASSIGN_OR_RETURN(plan, ChosenPlan(options));
    scenario.labels = LabelFaults(plan);
  }
  plan.has_helper_threads = plan.has_gpu;
  const bool stops = plan.Fatal() != nullptr;
  const double least_step_ns = plan.compute_ns / (options.is_drawn ? 1 : kComputeShare);
  if (!stops) plan.steps_after = StepsIn(options.future, 0.9 * least_step_ns) + 2;
  if (plan.steps + plan.steps_after > kMostSteps) {
    return absl::InvalidArgumentError("too many steps: shorten --history or --future");
  }
  scenario.job = simulator::Simulate(plan);

  const int64_t first_ns = EndOfStep(scenario.job, kStepsBefore - 1);
  const int64_t last_ns = EndOfStep(scenario.job, plan.last_step());
  scenario.step_ns = (last_ns - first_ns) / plan.steps;
  scenario.present_ns = stops ? StillSince(scenario.job) + absl::ToInt64Nanoseconds(kStandstill)
                              : last_ns + static_cast<int64_t>(0.4 * least_step_ns);
  scenario.history_start_ns =
      std::max(first_ns, scenario.present_ns - absl::ToInt64Nanoseconds(options.history));
  scenario.end_ns = scenario.present_ns + absl::ToInt64Nanoseconds(options.future);
  return scenario;
}

}  // namespace planetrace::fleet
