// How notes and findings list ranks.
#pragma once

#include <string>
#include <vector>

#include "proto/scan/profile.h"

namespace planetrace::report {

// "rank 3", or "ranks 3, 8-15". A long list is shortened.
std::string RanksText(const std::vector<int>& sorted_ranks);

// "rank 3 of 4", or "ranks 2-7 of 8 in job 2".
std::string UncapturedRanksText(const Job& job);

}  // namespace planetrace::report
