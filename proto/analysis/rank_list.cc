#include "proto/analysis/rank_list.h"

#include "absl/strings/str_split.h"
#include "re2/re2.h"

namespace planetrace::analysis {

std::vector<int> ParseRankList(absl::string_view text) {
  static const LazyRE2 kRange = {R"((\d{1,9})(?:-(\d{1,9})(?::(\d{1,9}))?)?)"};
  std::vector<int> ranks;
  for (const absl::string_view range : absl::StrSplit(text, ',')) {
    int first = 0;
    std::string last_text;
    std::string step_text;
    if (!RE2::FullMatch(std::string(range), *kRange, &first, &last_text, &step_text)) return {};
    const int last = last_text.empty() ? first : std::stoi(last_text);
    const int step = step_text.empty() ? 1 : std::stoi(step_text);
    if (last < first || step == 0 || (last - first) / step >= kMaxGroupSize - std::ssize(ranks)) {
      return {};
    }
    for (int rank = first; rank <= last; rank += step) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace planetrace::analysis
