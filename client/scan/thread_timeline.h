// What samples found each thread doing, in the order of time.
#pragma once

#include <string>
#include <vector>

#include "client/scan/sampled_stacks.h"

namespace planetrace::report {

struct SampleRow : Interval {
  StackAndState key;
};

struct ThreadTimeline {
  int64_t id = 0;
  std::string name;
  bool drives_job = false;      // It is the main thread, runs steps, or issues collectives.
  std::vector<SampleRow> rows;  // They do not overlap. In a very long session some are left out.
};

}  // namespace planetrace::report
