#pragma once

#include "absl/strings/string_view.h"

namespace planetrace {

// Ends the display name of a line on which an export repeats a process's steps for XProf's overview
// page. Its events were not recorded, so an import leaves them out.
inline constexpr absl::string_view kOverviewSuffix = "steps (for the overview page)";

}  // namespace planetrace
