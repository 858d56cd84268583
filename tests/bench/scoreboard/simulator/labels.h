// The truth about a simulated job: which findings a report should have.
#pragma once

#include <map>
#include <string>

#include "tests/bench/scoreboard/simulator/plan.h"

namespace planetrace::simulator {

// Makes each fault that slows the job larger, until it alone would cost a tenth of the step time.
// Returns the labels as a JSON list, in the form that scoring.py describes.
std::string SizeAndLabelFaults(Plan& plan);
// The labels of the faults as they are, without the speedups, which take simulations to learn.
std::string LabelFaults(const Plan& plan);

// Such as "slow-gpu".
std::map<std::string, FaultType> FaultsByName();

}  // namespace planetrace::simulator
