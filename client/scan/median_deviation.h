// The middle of some values and how far they scatter, in a way that a few outliers do not move.
#pragma once

#include <cmath>
#include <vector>

#include "proto/analysis/durations.h"

namespace planetrace::report {

struct MedianAndDeviation {
  double median = 0;
  double deviation = 0;  // The median absolute deviation (MAD).
};

// Both are 0 for no values.
inline MedianAndDeviation MedianAndDeviationOf(std::vector<double> values) {
  const double median = analysis::Median(values);
  for (double& value : values) value = std::abs(value - median);
  return {median, analysis::Median(std::move(values))};
}

}  // namespace planetrace::report
