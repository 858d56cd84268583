#include "tests/bench/scoreboard/simulator/labels.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tests/bench/scoreboard/simulator/training.h"

namespace planetrace::simulator {
namespace {

constexpr double kLeastSpeedup = 1.1;

struct Truth {
  const char* fault;
  const char* kind;
  const char* cause;  // Empty if several would be fair.
};

// In the order of FaultType.
constexpr Truth kTruths[] = {
    {"slow GPU", "straggler", "gpu"},
    {"slow code", "straggler", "code"},
    {"slow loader", "straggler", "loader"},
    {"hot host", "straggler", "gpu"},
    {"busy host", "straggler", "cpu_contention"},
    {"heavy stage", "uneven_stages", ""},
    {"uneven sequences", "uneven_work", ""},
    {"GC pauses", "slow_steps", "gc"},
    {"periodic stall", "slow_steps", "io"},
    {"shared stall", "slow_steps", "io"},
    {"single stall", "slow_steps", ""},
    {"slow link", "slow_link", "network"},
    {"absent rank", "absent", ""},
    {"mismatch", "mismatch", ""},
    {"deadlock", "deadlock", ""},
    {"stalled collective", "stalled", ""},
    {"death", "died", ""},
};

// The time of the whole steps, with only those faults for which `stays` holds.
template <typename Predicate>
double TimeWith(Plan plan, const Predicate& stays) {
  for (size_t i = 0; i < plan.faults.size(); ++i) {
    plan.faults[i].is_mended = plan.faults[i].is_fatal() || !stays(i);
  }
  const Job job = Simulate(plan);
  return static_cast<double>(EndOfStep(job, plan.last_step()) - EndOfStep(job, kStepsBefore - 1));
}

std::vector<int> RanksOnHostOf(int rank) {
  std::vector<int> ranks(kRanksPerHost);
  std::iota(ranks.begin(), ranks.end(), rank - rank % kRanksPerHost);
  return ranks;
}

// The keys that say whom a finding must name, and whom it may.
std::string BlameOf(const Plan& plan, const Fault& fault) {
  std::vector<int> ranks;
  std::vector<int> involved;
  bool may_name_involved = false;
  switch (fault.type) {
    case FaultType::kHotHost:
    case FaultType::kBusyHost:
      ranks = RanksOnHostOf(fault.rank);
      break;
    case FaultType::kGcPauses:
      for (int step = fault.first_step; step <= fault.last_step; step += fault.period) {
        involved.push_back(plan.PausedIn(step));
      }
      break;
    case FaultType::kSlowLink:
      // A recording cannot tell which end of a pipeline's link is the slow one.
      involved = RanksOnHostOf(fault.rank);
      for (const int way : {-1, 1}) {
        Place place = plan.PlaceOf(fault.rank);
        place.stage += way;
        if (place.stage >= 0 && place.stage < plan.stages) involved.push_back(plan.RankAt(place));
      }
      may_name_involved = true;
      break;
    case FaultType::kDeadlock:
      involved = plan.NeighboursOf(fault.rank);
      may_name_involved = true;
      break;
    case FaultType::kHeavyStage:
    case FaultType::kUnevenSequences:
    case FaultType::kSharedStall:
    case FaultType::kStalled:
      break;
    default:
      ranks = {fault.rank};
  }
  if (may_name_involved) ranks = {fault.rank};
  return absl::StrFormat(R"("ranks": [%s], "involved": [%s], "exact": %s)",
                         absl::StrJoin(ranks, ", "), absl::StrJoin(involved, ", "),
                         may_name_involved ? "false" : "true");
}

void Enlarge(Plan& plan, size_t index) {
  constexpr int kMostTries = 12;
  const auto healthy = [&] { return TimeWith(plan, [](size_t) { return false; }); };
  double healthy_ns = healthy();
  for (int i = 0; i < kMostTries; ++i) {
    if (TimeWith(plan, [&](size_t other) { return other == index; }) >=
        kLeastSpeedup * healthy_ns) {
      return;
    }
    plan.faults[index].size *= 1.4;
    if (plan.faults[index].type == FaultType::kHeavyStage) healthy_ns = healthy();
  }
}

// `speedups` has one for each fault, or is empty.
std::string LabelsOf(const Plan& plan, const std::vector<double>& speedups) {
  std::vector<std::string> labels;
  for (size_t i = 0; i < plan.faults.size(); ++i) {
    const Fault& fault = plan.faults[i];
    const Truth& truth = kTruths[static_cast<int>(fault.type)];
    std::string label = absl::StrFormat(R"({"fault": "%s", "kind": "%s", "cause": "%s", %s)",
                                        truth.fault, truth.kind, truth.cause, BlameOf(plan, fault));
    if (fault.type == FaultType::kHeavyStage) {
      absl::StrAppendFormat(&label, R"(, "stage": %d)", plan.PlaceOf(fault.rank).stage);
    }
    if (!fault.is_fatal() && !speedups.empty()) {
      absl::StrAppendFormat(&label, R"(, "speedup": %.4f)", speedups[i]);
    }
    labels.push_back(label + "}");
  }
  return "[" + absl::StrJoin(labels, ", ") + "]";
}

}  // namespace

std::map<std::string, FaultType> FaultsByName() {
  std::map<std::string, FaultType> faults;
  for (size_t i = 0; i < std::size(kTruths); ++i) {
    std::string name = absl::AsciiStrToLower(kTruths[i].fault);
    std::ranges::replace(name, ' ', '-');
    faults[name] = static_cast<FaultType>(i);
  }
  return faults;
}

std::string LabelFaults(const Plan& plan) { return LabelsOf(plan, {}); }

std::string SizeAndLabelFaults(Plan& plan) {
  bool is_slowed = false;
  for (size_t i = 0; i < plan.faults.size(); ++i) {
    if (plan.faults[i].is_fatal()) continue;
    Enlarge(plan, i);
    is_slowed = true;
  }
  const double now_ns = is_slowed ? TimeWith(plan, [](size_t) { return true; }) : 0;
  std::vector<double> speedups(plan.faults.size());
  for (size_t i = 0; i < plan.faults.size(); ++i) {
    if (plan.faults[i].is_fatal()) continue;
    speedups[i] = now_ns / TimeWith(plan, [&](size_t other) { return other != i; });
  }
  return LabelsOf(plan, speedups);
}

}  // namespace planetrace::simulator
