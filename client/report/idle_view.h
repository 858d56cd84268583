#pragma once

#include "client/report/table.h"
#include "proto/scan/profile.h"

namespace planetrace::report {

// What the hosts did while their GPUs idled: a row for each kind of work, the longest first.
Table HostWhileIdleTable(const Profile& profile);

}  // namespace planetrace::report
