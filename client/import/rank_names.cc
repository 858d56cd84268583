#include "client/import/rank_names.h"

#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "client/import/input_file.h"
#include "client/session/session.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

struct RankInName {
  size_t index = 0;
  int32_t rank = 0;
  std::string name;          // Of the file or the folder.
  std::string other_text;    // The path without that number.
  std::string path_pattern;  // These have no digits at all.
  std::string folder_pattern;
};

std::optional<RankInName> FindRankInName(const std::filesystem::path& path, size_t index) {
  static const LazyRE2 kNumbered = {R"((?i)(rank[ _:=-]?|TP-?)\d+)"};
  if (path.empty()) return std::nullopt;
  std::string name = ProfileStem(path);
  if (!RankInText(name)) {
    name = FolderName(path.parent_path() / ".");
    if (!absl::StartsWith(name, "rank")) return std::nullopt;
  }
  const std::optional<int32_t> rank = RankInText(name);
  if (!rank) return std::nullopt;
  RankInName found{index, *rank, name, path, path, path.parent_path()};
  RE2::GlobalReplace(&found.other_text, *kNumbered, "\\1");
  std::erase_if(found.path_pattern, absl::ascii_isdigit);
  std::erase_if(found.folder_pattern, absl::ascii_isdigit);
  return found;
}

}  // namespace

std::optional<int32_t> RankInText(const std::string& text) {
  static const LazyRE2 kRank = {R"((?i)(?:^|[^a-z])rank[ _:=-]?(\d{1,7})(?:\D|$))"};
  static const LazyRE2 kTensorParallel = {R"((?:^|-)TP-?(\d{1,7})$)"};
  int32_t rank = 0;
  static const LazyRE2 kOtherRank = {"(?i)(local|node|lora)[ _-]?rank"};
  if (RE2::PartialMatch(text, *kRank, &rank) && !RE2::PartialMatch(text, *kOtherRank)) return rank;
  if (RE2::PartialMatch(text, *kTensorParallel, &rank)) return rank;
  return std::nullopt;
}

std::vector<std::optional<int32_t>> RanksFromNames(
    const std::vector<std::filesystem::path>& paths) {
  static const LazyRE2 kOnlyRank = {R"((?i)(?:trace[._-])?rank[ _-]?\d+(?:[._-]trace)?)"};
  static const LazyRE2 kLora = {"(?i)lora"};
  std::vector<RankInName> names;
  std::map<std::string, std::set<int32_t>> ranks_of_siblings;
  std::set<std::string> patterns_with_zero;  // Processes count from 0, and sizes do not.
  for (size_t i = 0; i < paths.size(); ++i) {
    std::optional<RankInName> found = FindRankInName(paths[i], i);
    if (!found) continue;
    ranks_of_siblings[found->other_text].insert(found->rank);
    if (found->rank == 0) patterns_with_zero.insert({found->path_pattern, found->folder_pattern});
    names.push_back(*std::move(found));
  }
  std::vector<std::optional<int32_t>> ranks(paths.size());
  for (const RankInName& found : names) {
    const bool is_rank = RE2::PartialMatch(found.name, *kLora)
                             ? patterns_with_zero.contains(found.path_pattern)
                             : RE2::FullMatch(found.name, *kOnlyRank) ||
                                   ranks_of_siblings[found.other_text].size() > 1 ||
                                   patterns_with_zero.contains(found.folder_pattern);
    if (is_rank) ranks[found.index] = found.rank;
  }
  return ranks;
}

}  // namespace planetrace
