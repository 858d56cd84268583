// Estimates by how much planetrace's own tracers stretched a job's steps.
#pragma once

#include "client/scan/profile.h"

namespace planetrace::report {

// Counts the events of one process that cost its threads time.
class OwnCostMeter {
 public:
  // For each event on a line of a host thread, in the order of their starts.
  void Add(LineKind /*kind*/, bool /*drives_job*/, int64_t /*start_ps*/) {}
  // Sets ProcessProfile::own_cost. The process's steps must be final.
  void Finish(const v1::Process& /*record*/, ProcessProfile& /*process*/) {}
};

// Completes a scan, once its jobs are known: charges each rank with what its workers cost it.
inline void SettleOwnCost(Profile& /*profile*/) {}

}  // namespace planetrace::report
