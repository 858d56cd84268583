// What the gate needs of one run, so that its profile can go before the other run is read.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "proto/scan/profile.h"

namespace planetrace::report {

// The time that something takes of one step. For code, scopes and kernels it is that of the rank
// that has the most, so that one slow rank does not vanish among many.
struct StepCost {
  std::string name;
  double ns = 0;
};

struct GateJob {
  std::string name;
  std::string label;  // Empty if its run has no other job.
  size_t ranks = 0;   // Those with steps.
  // The nth is the mean of its ranks' nth steps, since ranks that wait for each other are no
  // independent samples. A first step that is start-up is left out.
  std::vector<double> step_ns;
  double between_steps_ns = 0;  // The median.
  // By view, and by a name that stays the same from run to run.
  std::map<std::pair<std::string, std::string>, StepCost> costs;
};

struct GateRun {
  std::vector<GateJob> jobs;  // Those with whole steps.
  std::string incident;       // The summary of a death or hang, if there was one.
};

GateRun GateRunOf(const Profile& profile);

}  // namespace planetrace::report
