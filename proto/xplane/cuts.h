// The values of the stat `cut`.
#pragma once

#include "absl/strings/string_view.h"

namespace planetrace {

inline constexpr absl::string_view kCutAtStart = "start";
inline constexpr absl::string_view kCutAtStop = "stop";
inline constexpr absl::string_view kCutAtBoth = "start and stop";
inline constexpr absl::string_view kCutAtExit = "exit";      // Its thread or process ended first.
inline constexpr absl::string_view kCutByAbort = "abort";    // Its communicator went away first.
inline constexpr absl::string_view kCutByLoss = "lost end";  // It was over by then at the latest.

}  // namespace planetrace
