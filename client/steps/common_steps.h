// Finds the steps that all ranks of a job have.
//
// Two ranks' steps are the same step if they have the same number, and where a number comes round
// again, if they are also the nearest in time. If the ranks' numbers cannot be compared, since they
// count from the capture's start or have different origins, steps are the same if they coincide.
#pragma once

#include <span>
#include <vector>

#include "client/steps/process_steps.h"
#include "proto/session.pb.h"

namespace planetrace {

struct RankSteps {
  const StepList* list = nullptr;
  const v1::HostClock* clock = nullptr;
};

// For each rank, the first `count` steps in a row that all have. If they have fewer in common, it
// gives the most that they do. Numbers that count from the capture's start become the first rank's.
std::vector<StepList> FindCommonSteps(std::span<const RankSteps> ranks, size_t count);

}  // namespace planetrace
