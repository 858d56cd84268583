// How findings and tables write times and shares.
#pragma once

#include <cmath>
#include <string>

#include "absl/strings/str_format.h"
#include "proto/base/units.h"

namespace planetrace::report {

// "12.3 ms", or "-" for a time that is not known.
inline std::string TimeText(double ns) {
  if (!std::isfinite(ns)) return "-";
  return ns == 0 ? "0" : FormatNanoseconds(ns);
}

// "25%" for 0.25.
inline std::string PercentText(double share) { return absl::StrFormat("%.0f%%", 100 * share); }

}  // namespace planetrace::report
