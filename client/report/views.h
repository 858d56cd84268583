// A profile's tables, with all their rows.
#pragma once

#include <span>

#include "client/report/profile.h"
#include "client/report/stragglers.h"
#include "client/report/table.h"

namespace planetrace::report {

Table OpsTable(const Profile& profile);
Table KernelsTable(const Profile& profile);
Table ScopesTable(const Profile& profile);
Table CodeTable(const Profile& profile);

Table HostsTable(const Profile& profile);
Table ProcessesTable(const Profile& profile);
Table StepTimeTable(const Profile& profile);  // One row, for all processes.
Table GpuTimeTable(const Profile& profile);   // A row for each part of GpuSplit.
Table StepsTable(const Profile& profile);
Table EachStepTable(const Profile& profile);
Table StragglersTable(const Profile& profile, const std::vector<Stragglers>& stragglers);

// Sets GpuUse::is_counted, and notes the GPUs that are left out. A process often touches GPU 0 by
// accident while it works on another.
void ChooseCountedGpus(Profile& profile);

// The mean over some GPUs. The four parts add up to the training time, or without steps to the
// time that was recorded.
struct GpuSplit {
  int gpus = 0;
  double compute_ns = kBlank;
  double communication_ns = kBlank;  // While nothing computes.
  double copy_ns = kBlank;           // While nothing else runs.
  double idle_ns = kBlank;

  double total_ns() const { return compute_ns + communication_ns + copy_ns + idle_ns; }
};
GpuSplit SplitGpuTime(const Profile& profile, std::span<const ProcessProfile> processes);
// The same for findings. In a capture without steps, which may hold the job's start-up and
// shutdown, a GPU counts from its first work to its last.
GpuSplit SplitWorkingGpuTime(const Profile& profile, std::span<const ProcessProfile> processes);

// Whole steps, and cut ones by their length.
double CountSteps(const Profile& profile);

}  // namespace planetrace::report
