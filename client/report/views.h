// A profile's tables, with all their rows.
#pragma once

#include <vector>

#include "client/diagnose/stragglers.h"
#include "client/report/table.h"
#include "proto/scan/profile.h"

namespace planetrace::report {

Table OpsTable(const Profile& profile);
Table KernelsTable(const Profile& profile);
Table ScopesTable(const Profile& profile);
Table CodeTable(const Profile& profile);
// What the code view leaves out.
std::vector<std::string> NotesOnCode(const Profile& profile);

Table HostsTable(const Profile& profile);
Table FaultsTable(const Profile& profile);
Table ProcessesTable(const Profile& profile);
Table StepTimeTable(const Profile& profile);  // One row, for all processes.
Table GpuTimeTable(const Profile& profile);   // A row for each part of GpuSplit.
// For each job, the parts that its mean step adds up from.
// Phases are the host's, and a loop that reads its loss waits there for backward's kernels too.
inline constexpr char kPhasesBesideGpu[] = ", on the host with its waits for the GPU";
bool AnyUsesGpu(const Profile& profile);
Table StepPartsTable(const Profile& profile);
Table StepsTable(const Profile& profile);
Table EachStepTable(const Profile& profile);
Table StragglersTable(const Profile& profile, const std::vector<Stragglers>& stragglers);
// A row for each group, kind of collective and size.
Table CollectivesTable(const Profile& profile);

// Whole steps, and cut ones by their length.
double CountSteps(const Profile& profile);

}  // namespace planetrace::report
