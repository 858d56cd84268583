// The text of the stat `group_ranks`: a group's members as ranks of the job, in the order of their
// ranks in the group. "0-3,8,16-72:8" is 0, 1, 2, 3, 8, and every eighth from 16 to 72.
#pragma once

#include <vector>

#include "absl/strings/string_view.h"

namespace planetrace::analysis {

inline constexpr int kMaxGroupSize = 1 << 18;

// Empty if the text is malformed, or lists more than kMaxGroupSize.
std::vector<int> ParseRankList(absl::string_view text);

}  // namespace planetrace::analysis
