// The parts of proto/analysis that the scan, the findings and the views all speak of.
#pragma once

#include "proto/analysis/collective.h"
#include "proto/analysis/durations.h"
#include "proto/analysis/interval.h"
#include "proto/analysis/names.h"
#include "proto/analysis/step.h"

namespace planetrace::report {

using analysis::Collective;
using analysis::DeviceWorkKind;
using analysis::Durations;
using analysis::Interval;
using analysis::IntervalUnion;
using analysis::kEarlySteps;
using analysis::kEnoughSteps;
using analysis::kNoName;
using analysis::kOtherNames;
using analysis::Median;
using analysis::MemoryBudget;
using analysis::NameId;
using analysis::Names;
using analysis::NameTraits;
using analysis::ShortFrameName;
using analysis::Step;
using analysis::SumPs;
using analysis::ToNs;

}  // namespace planetrace::report
