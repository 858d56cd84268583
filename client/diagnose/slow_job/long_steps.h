// The steps in which ranks lost time, and the words for them. slow_steps.cc finds and judges them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "client/diagnose/slow_job/mending.h"

namespace planetrace::report {

struct LongStep {
  const RankStep* step = nullptr;
  double lost_ns = 0;
};

// By the index of the step, each with the longest first.
using LongSteps = std::map<int, std::vector<LongStep>>;

// Whether this one is about as long as the longest of its step.
inline bool Leads(const LongStep& entry, const std::vector<LongStep>& steps) {
  return 2 * entry.lost_ns >= steps[0].lost_ns;
}

// `all` must not be empty for any of these.
const LongStep& LongestOf(const LongSteps& all);

// ", one in every 50", if they come at a fixed pace.
std::string PaceText(const LongSteps& all);

// "`subject` cost 12% of the step time".
std::string CostText(const char* subject, double speedup);

// Says how many steps are slow, and which is the worst. With `names_rank`, it also says where.
void AddStepEvidence(const Mending& mending, const LongSteps& all, bool names_rank,
                     Finding& finding);

// A `slow_steps` finding with its cause. `at_fault` are lanes; with none, `what` is its summary.
Finding DescribeStalls(const Mending& mending, const LongSteps& all,
                       const std::vector<int>& at_fault, const std::string& what);

}  // namespace planetrace::report
