#pragma once

#include <cstdint>

#include "tracer/agent/region.h"

namespace planetrace::agent {

// Moves one buffer's name table from period to period, in the steps that abi/shared_memory.h lists.
// Writers take no part in it: a new period is a new epoch (writer.h), which they check anyway.
class NameRotation {
 public:
  // Takes the next step if it is due, and never waits. For the control thread, whenever it wakes.
  void Advance(Region& region, int64_t now_ms);

 private:
  uint32_t retired_periods_ = 0;
  int64_t period_began_ms_ = 0;
};

}  // namespace planetrace::agent
