#pragma once

#include <vector>

#include "client/diagnose/findings.h"
#include "client/report/table.h"

namespace planetrace::report {

// Says how the step time differs from the baseline's, and which rows account for that. All tables
// must have been joined with the baseline's.
std::vector<Finding> FindingsOnChange(const Table& step_time, const std::vector<Table>& changes);

}  // namespace planetrace::report
