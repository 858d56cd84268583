#pragma once

#include <charconv>
#include <cstddef>
#include <span>
#include <string_view>

namespace planetrace::abi {

inline constexpr ptrdiff_t kMostBytesOfRankRange = 36;

// Writes a group's members as the stat `group_ranks` has them, in the order of their ranks in the
// group: "0-3,8". Eight or more that are evenly spaced become "first-last:step", which keeps the
// groups of a large mesh short. Empty if the text does not fit `buffer`.
inline std::string_view FormatRankList(std::span<const int> ranks, std::span<char> buffer) {
  constexpr size_t kFewestWithStep = 8;
  char* to = buffer.data();
  char* const end = to + buffer.size();
  const auto append = [&](char separator, int number) {
    if (to != buffer.data()) *to++ = separator;
    to = std::to_chars(to, end, number).ptr;
  };
  while (!ranks.empty()) {
    if (end - to < kMostBytesOfRankRange) return {};
    const int step = ranks.size() > 1 ? ranks[1] - ranks[0] : 0;
    size_t count = 1;
    while (step > 0 && count < ranks.size() && ranks[count] - ranks[count - 1] == step) ++count;
    if (step != 1 && count < kFewestWithStep) count = 1;
    append(',', ranks[0]);
    if (count > 1) append('-', ranks[count - 1]);
    if (count > 1 && step != 1) append(':', step);
    ranks = ranks.subspan(count);
  }
  return {buffer.data(), to};
}

}  // namespace planetrace::abi
