#pragma once

#include "proto/analysis/collective.h"
#include "proto/analysis/step.h"

namespace planetrace::analysis {

// What ProcessAnalysis finds out about one process.
struct ProcessSummary : StepSummary, CollectiveSummary {};

}  // namespace planetrace::analysis
