// What stack samples add to the estimate of the tracers' cost.
#pragma once

#include <vector>

#include "proto/scan/profile.h"

namespace planetrace::report {

// How the threads that drive a process spent the time in which it was traced.
struct DriverStates {
  bool is_sampled = false;
  // The time that they needed for each unit of CPU time. It is above 1 if they waited for a core.
  double time_per_cpu_time = 1;
  // These two are shares of the time. The first is for running Python's interpreter or waiting for
  // a core in it, and is 0 where samples cannot tell that from native code.
  double in_interpreter = 0;
  double waiting_for_gil = 0;
  bool runs_python_3_11 = false;
};

// One for each process of the profile.
std::vector<DriverStates> ReadDriverStates(const Profile& profile);

}  // namespace planetrace::report
