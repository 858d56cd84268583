#pragma once

#include <vector>

#include "proto/scan/attribution.h"

namespace planetrace::report {

// Stands in for the samples of a thread that has none, so that it can be judged idle or not. Its
// state is inferred from the names of the built-in functions that it was in.
analysis::ThreadHabits HabitsOfTimedCalls(const Profile& profile,
                                          const std::vector<HeldCall>& calls);

}  // namespace planetrace::report
