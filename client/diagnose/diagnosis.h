// Runs every check on a profile, and puts what they find in the order of what matters most.
#pragma once

#include <vector>

#include "client/diagnose/findings.h"
#include "client/diagnose/stragglers.h"
#include "client/diagnose/verdict.h"

namespace planetrace::report {

struct Diagnosis {
  std::vector<Finding> findings;  // Deaths, then hangs, then the rest by cost.
  Verdict verdict;
  std::vector<std::string> notes;
  std::vector<Stragglers> stragglers;  // An entry for each job.
};

enum class Checks { kAll, kOfRanks };

Diagnosis Diagnose(const Profile& profile, Checks checks);

// A stop is a death or a hang. FindStops gives just those, and so needs no replay.
bool IsStop(const Finding& finding);
std::vector<Finding> FindStops(const Profile& profile);

}  // namespace planetrace::report
