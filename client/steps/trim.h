// Cuts a finished session down to the steps that were chosen for it.
//
//   a process with steps      from the start of its first to the end of its last, and all the GPU
//                             work that it launched in that time
//   the rest of its job       from the earliest of its job's steps to the latest
//   other processes, hosts    from the earliest of all steps to the latest
//
// Steps that the analysis has only inferred are written as events, since so short a session may
// not repeat often enough for a report to find them again.
#pragma once

#include <filesystem>
#include <map>
#include <set>

#include "absl/status/status.h"
#include "client/steps/process_steps.h"
#include "proto/session.pb.h"

namespace planetrace {

// The index of a host in the manifest, and the id of one of its processes.
using ProcessKey = std::pair<int, uint32_t>;

struct StepChoice {
  std::map<ProcessKey, StepList> steps;
  // These lack their steps. They are kept whole, and so is all that belongs to no job with steps.
  std::set<std::string> unfinished_jobs;
};

// Replaces the streams and updates `manifest`, which the caller must then save. After a failure to
// write, both are as they were. A stream that `fetch` could still add to is left alone.
absl::Status TrimToSteps(const StepChoice& choice, const std::filesystem::path& folder,
                         v1::Manifest& manifest);

}  // namespace planetrace
