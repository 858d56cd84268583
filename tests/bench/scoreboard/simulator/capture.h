// Writes the session that a capture of a simulated job would give: its window, clocks and exits.
#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "tests/bench/scoreboard/simulator/job.h"
#include "tests/bench/scoreboard/simulator/plan.h"

namespace planetrace::simulator {

absl::Status WriteSession(const Plan& plan, const Job& job, const std::filesystem::path& folder);

}  // namespace planetrace::simulator
