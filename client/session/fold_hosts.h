// Many names or ranks in few words.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace planetrace {

inline constexpr size_t kMostUnfolded = 4;

// Such as "gpu[0001-1250],login" or "rack[1-2]n[1-4]", which the command line takes as those very
// hosts. Their order does not count, and neither do repetitions.
std::string FoldHosts(const std::vector<std::string>& names);

// The same for a line of text. Up to kMostUnfolded stay as they are, "gpu01, gpu02", and a list
// that folds badly ends in "and 930 more".
std::string BriefHosts(std::vector<std::string> names);

// "0-2,5", as --rank takes it. After 16 ranges it ends in "and 930 more".
std::string BriefRanks(const std::set<int32_t>& ranks);

}  // namespace planetrace
