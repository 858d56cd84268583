#pragma once

#include <string>
#include <vector>

#include "proto/scan/profile.h"

namespace planetrace::report {

// Processes by steps. With many steps a column holds several, and shows the longest.
struct HeatMap {
  struct Strip {
    std::string process;
    std::vector<double> step_ns;  // NaN where the process has no step.
    std::vector<double> work_ns;
  };

  std::vector<std::pair<int64_t, int64_t>> columns;  // The first and last step's number.
  std::vector<Strip> strips;
};

HeatMap MakeHeatMap(const Profile& profile);

}  // namespace planetrace::report
