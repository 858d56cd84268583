// What a request's filter means for the rest of the request.
#pragma once

#include <cstdint>

#include "proto/base/contract.h"
#include "proto/profiler.pb.h"

namespace planetrace {

// A daemon of protocol 1 passes over `slurm_jobs`, and would trace every job on its node. It
// refuses a request of a later protocol before it touches any process. So a request with that field
// says protocol 2. All other requests, and all responses, say kProtocolVersion, which older
// programs understand.
inline constexpr uint32_t kSlurmJobsProtocolVersion = 2;

inline uint32_t ProtocolVersionFor(const v1::ProcessFilter& filter) {
  return filter.slurm_jobs().empty() ? kProtocolVersion : kSlurmJobsProtocolVersion;
}

// False if it may leave out some processes of a job, so that their absence is no loss.
inline bool TakesWholeJobs(const v1::ProcessFilter& filter) {
  return filter.pids().empty() && filter.ranks().empty() && filter.command_regex().empty();
}

}  // namespace planetrace
