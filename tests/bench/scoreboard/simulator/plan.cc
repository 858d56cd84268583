#include "tests/bench/scoreboard/simulator/plan.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tests/bench/scoreboard/simulator/dice.h"

namespace planetrace::simulator {
namespace {

int DrawRanks(Dice& dice) {
  constexpr std::pair<int, int> kPercentOfJobs[] = {
      {8, 16},  {16, 16}, {24, 4},  {32, 14},  {48, 4},   {64, 12}, {96, 3},
      {128, 9}, {256, 8}, {512, 6}, {1024, 4}, {2048, 2}, {4096, 2}};
  int left = dice.Below(100);
  for (const auto& [ranks, percent] : kPercentOfJobs) {
    left -= percent;
    if (left < 0) return ranks;
  }
  return kRanksPerHost;
}

void DrawLayout(Dice& dice, Plan& plan) {
  const bool is_large = plan.ranks >= 1024;
  // With one replica nothing could tell a slow rank from a heavy stage.
  do {
    plan.shards = dice.OneOf({1, 1, 1, 2, 4, 8});
    plan.stages = dice.OneOf({1, 1, 1, 1, 2, 4, 4, is_large ? 4 : 8});
    plan.replicas = plan.ranks / (plan.shards * plan.stages);
  } while (plan.replicas < 2 || plan.replicas * plan.shards * plan.stages != plan.ranks);
  const int experts = dice.OneOf({4, 8});
  if (dice.Chance(0.3) && plan.replicas % experts == 0) plan.experts = experts;
  plan.stages_are_outermost = dice.Chance(0.7);
  if (plan.stages > 1) {
    plan.microbatches = plan.stages + (is_large ? 2 : dice.Below(plan.stages + 3));
    plan.layers = is_large ? 1 : dice.OneOf({1, 2});
  } else {
    plan.microbatches = is_large ? 1 : dice.OneOf({1, 1, 1, 2});
    plan.layers = dice.OneOf({3, 4, 6});
  }
  plan.gradients = dice.OneOf({Gradients::kBuckets, Gradients::kBuckets, Gradients::kAtEnd,
                               plan.stages > 1 ? Gradients::kAtEnd : Gradients::kSharded});
  plan.has_gpu = plan.ranks > 256 || dice.Chance(0.7);
  plan.fuses_transfers = !plan.has_gpu || dice.Chance(0.5);
  plan.reduces_metrics = dice.Chance(0.5);
  plan.runs_ahead = plan.has_gpu && dice.Chance(0.2);
  plan.marks_steps = dice.Chance(0.4);
}

void DrawTimes(Dice& dice, Plan& plan) {
  plan.steps = plan.ranks >= 1024 ? 12 : 14 + dice.Below(plan.ranks >= 128 ? 10 : 26);
  plan.first_step_number = 20 + dice.Below(5000);
  plan.compute_ns = dice.Between(100e6, 600e6);
  plan.gradient_share = dice.Between(0.05, 0.3);
  plan.jitter = plan.has_gpu ? dice.Between(0.005, 0.03) : dice.Between(0.02, 0.06);
  plan.spread = dice.Between(0.005, 0.02);
  plan.clock_error_ns = dice.OneOf({20e3, 50e3, 1e6, 10e6});
  plan.knows_clock_bound = dice.Chance(0.75);
}

// A fault is planted only where the recording could tell it from the others.
bool CanTell(const Plan& plan, FaultType type) {
  const bool host_has_peers = plan.shards * plan.replicas >= 3 * kRanksPerHost;
  switch (type) {
    case FaultType::kSlowGpu:
      return plan.has_gpu;
    case FaultType::kHotHost:
      return plan.has_gpu && host_has_peers;
    case FaultType::kBusyHost:
      return host_has_peers;
    case FaultType::kHeavyStage:
      return plan.stages > 1;
    case FaultType::kSlowLink:
      return plan.RankAt({.replica = plan.replicas - 1}) >= kRanksPerHost;
    case FaultType::kMismatch:
      return plan.replicas >= 3;
    default:
      return true;
  }
}

FaultType DrawType(Dice& dice, const Plan& plan, bool is_fatal) {
  using enum FaultType;
  while (true) {
    const FaultType type =
        is_fatal ? dice.OneOf({kAbsent, kMismatch, kDeadlock, kStalled, kDeath})
                 : dice.OneOf({kSlowGpu, kSlowGpu, kSlowCode, kSlowLoader, kHotHost, kBusyHost,
                               kHeavyStage, kHeavyStage, kHeavyStage, kHeavyStage, kUnevenSequences,
                               kUnevenSequences, kGcPauses, kGcPauses, kPeriodicStall, kSharedStall,
                               kSingleStall, kSlowLink, kSlowLink});
    if (CanTell(plan, type)) return type;
  }
}

bool StrikesNowAndThen(FaultType type) {
  return type >= FaultType::kGcPauses && type <= FaultType::kSingleStall;
}

void DrawStepsAndSize(Dice& dice, const Plan& plan, Fault& fault) {
  if (fault.is_fatal()) {
    fault.first_step = fault.last_step = plan.last_step() + 1;
  } else if (fault.type == FaultType::kUnevenSequences) {
    fault.size = dice.Between(0.15, 0.4);
  } else if (fault.type == FaultType::kSingleStall) {
    fault.first_step = fault.last_step = kStepsBefore + 2 + dice.Below(plan.steps - 4);
    fault.size = dice.Between(3, 15);
  } else if (StrikesNowAndThen(fault.type)) {
    fault.first_step = kStepsBefore + 1 + dice.Below(2);
    fault.last_step = plan.last_step() - 1;
    fault.period = 4 + dice.Below(std::max(1, plan.steps / 4 - 3));
    fault.size = dice.Between(1, 4);
  } else if (fault.type == FaultType::kSlowLink) {
    fault.size = dice.Between(2, 8);
    // With few groups to compare it with, only the link's own past shows that it is slow.
    if (plan.shards * plan.stages < 4) {
      fault.first_step = kStepsBefore + plan.steps / 2;
      fault.last_step = fault.first_step + plan.steps / 3 - 1;
    }
  }
}

Fault DrawFault(Dice& dice, const Plan& plan, bool is_fatal) {
  Fault fault{.type = DrawType(dice, plan, is_fatal),
              .rank = dice.Below(plan.ranks),
              .size = dice.Between(0.15, 0.9),
              .variant = dice.Below(12)};
  Place place = plan.PlaceOf(fault.rank);
  if (fault.type == FaultType::kSlowLoader) place.stage = 0;  // No other stage loads.
  if (fault.type == FaultType::kHeavyStage && dice.Chance(0.5)) place.stage = plan.stages - 1;
  fault.rank = plan.RankAt(place);
  DrawStepsAndSize(dice, plan, fault);
  return fault;
}

bool AreDistinct(const Fault& a, const Fault& b) {
  const auto is_of_host = [](const Fault& fault) {
    return fault.type == FaultType::kHotHost || fault.type == FaultType::kBusyHost;
  };
  if (is_of_host(a) || is_of_host(b)) {
    if (is_of_host(a) == is_of_host(b)) return false;
    if (a.rank / kRanksPerHost == b.rank / kRanksPerHost) return false;
  }
  return a.type != b.type && a.rank != b.rank &&
         !(StrikesNowAndThen(a.type) && StrikesNowAndThen(b.type));
}

void DrawFaults(Dice& dice, Plan& plan) {
  const size_t count = dice.OneOf({0, 1, 1, 1, 2});
  if (count == 0) return;
  plan.faults.push_back(DrawFault(dice, plan, dice.Chance(0.3)));
  while (plan.faults.size() < count) {
    const Fault second = DrawFault(dice, plan, /*is_fatal=*/false);
    if (AreDistinct(plan.faults[0], second)) plan.faults.push_back(second);
  }
  const Fault& first = plan.faults[0];
  if (first.type == FaultType::kDeadlock) plan.reduces_metrics = true;
  // Only gloo tells of collectives from before the capture.
  plan.is_captured_late = count == 1 && first.is_fatal() && first.type != FaultType::kDeath &&
                          !plan.has_gpu && dice.Chance(0.5);
}

}  // namespace

Place Plan::PlaceOf(int rank) const {
  const int rest = rank / shards;
  if (stages_are_outermost) return {rank % shards, rest % replicas, rest / replicas};
  return {rank % shards, rest / stages, rest % stages};
}

int Plan::RankAt(const Place& place) const {
  return place.shard + shards * (stages_are_outermost ? place.stage * replicas + place.replica
                                                      : place.replica * stages + place.stage);
}

std::vector<int> Plan::NeighboursOf(int rank) const {
  std::vector<int> neighbours(4);
  std::iota(neighbours.begin(), neighbours.end(), rank - rank % 4);
  return neighbours;
}

int Plan::PausedIn(int step) const {
  // The stride is a prime, so that the rank changes from pause to pause.
  return static_cast<int>((Dice({seed, -1}).Below(ranks) + int64_t{step} * 1237) % (ranks - 1));
}

const Fault* Plan::Fatal() const {
  const auto found = std::ranges::find_if(faults, &Fault::is_fatal);
  return found == faults.end() ? nullptr : &*found;
}

std::string Plan::Describe() const {
  constexpr const char* kGradientNames[] = {"buckets", "sharded", "one all-reduce"};
  std::string text =
      absl::StrFormat("%s dp%d tp%d pp%d ep%d, %s", has_gpu ? "NCCL" : "gloo", replicas, shards,
                      stages, experts, kGradientNames[static_cast<int>(gradients)]);
  if (stages > 1) absl::StrAppend(&text, fuses_transfers ? ", fused sends" : ", async sends");
  if (runs_ahead) absl::StrAppend(&text, ", host ahead");
  if (is_captured_late) absl::StrAppend(&text, ", captured late");
  absl::StrAppendFormat(&text, ", %d %s steps, clocks within %g ms%s", steps,
                        marks_steps ? "marked" : "found", clock_error_ns / 1e6,
                        knows_clock_bound ? "" : " (no bound)");
  return text;
}

Fault FaultOn(const Plan& plan, FaultType type, int rank) {
  Dice dice({plan.seed, 10});
  Fault fault{.type = type, .rank = rank, .size = 0.3, .variant = dice.Below(12)};
  DrawStepsAndSize(dice, plan, fault);
  return fault;
}

Plan DrawPlan(int64_t seed, std::optional<int> ranks) {
  Dice dice({seed});
  Plan plan{.seed = seed, .ranks = ranks.value_or(DrawRanks(dice))};
  DrawLayout(dice, plan);
  DrawTimes(dice, plan);
  DrawFaults(dice, plan);
  return plan;
}

}  // namespace planetrace::simulator
