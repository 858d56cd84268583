// Splits the time of GPUs into compute, communication, copies and idling.
#pragma once

#include <cmath>
#include <span>

#include "proto/scan/profile.h"

namespace planetrace::report {

// Sets GpuUse::is_counted, and notes the GPUs that are left out. A process often touches GPU 0 by
// accident while it works on another.
void ChooseCountedGpus(Profile& profile);

// Adds a note if SplitWorkingGpuTime leaves out much of the time of a GPU that counts.
void NoteIdleEnds(Profile& profile);

// The mean over some GPUs. The four parts add up to the training time, or without steps to the
// time that was recorded. They are NaN if no GPU counts.
struct GpuSplit {
  int gpus = 0;
  double compute_ns = NAN;
  double communication_ns = NAN;  // While nothing computes.
  double copy_ns = NAN;           // While nothing else runs.
  double idle_ns = NAN;

  double total_ns() const { return compute_ns + communication_ns + copy_ns + idle_ns; }
};
GpuSplit SplitGpuTime(const Profile& profile, std::span<const ProcessProfile> processes);
// The same for findings. In a capture without steps, which may hold the job's start-up and
// shutdown, a GPU counts from its first work to its last.
GpuSplit SplitWorkingGpuTime(const Profile& profile, std::span<const ProcessProfile> processes);

}  // namespace planetrace::report
