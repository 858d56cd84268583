#include <gmock/gmock.h>

#include <random>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "client/discovery/host_list.h"
#include "client/session/fold_hosts.h"
#include "client/session/fold_lines.h"

namespace planetrace {
namespace {

// `pattern` with each number from `first` to `last` for its "#".
std::vector<std::string> Numbered(const std::string& pattern, int first, int last, int width = 1) {
  std::vector<std::string> texts;
  for (int number = first; number <= last; ++number) {
    texts.push_back(absl::StrReplaceAll(pattern, {{"#", absl::StrFormat("%0*d", width, number)}}));
  }
  return texts;
}

std::set<std::string> AddressesIn(const std::vector<std::string>& lists) {
  HostList hosts(7431);
  for (const std::string& list : lists) EXPECT_TRUE(hosts.Add(list).ok()) << list;
  const std::vector<std::string> unique = hosts.Unique();
  return {unique.begin(), unique.end()};
}

TEST(FoldHosts, WritesRanges) {
  EXPECT_EQ(FoldHosts(Numbered("gpu#", 1, 1250, 4)), "gpu[0001-1250]");
  EXPECT_EQ(FoldHosts({"n10", "n9", "login", "n12", "n9"}), "login,n[9-10,12]");
  EXPECT_EQ(FoldHosts({"r1n1", "r1n2", "r2n1", "r2n2", "r3n1"}), "r3n1,r[1-2]n[1-2]");
  EXPECT_EQ(FoldHosts({"n1", "n01", "n02"}), "n[1,01-02]");
  EXPECT_EQ(FoldHosts({"[::1]:1", "[::2]:1"}), "[::1]:1,[::2]:1");
  EXPECT_EQ(FoldHosts({}), "");
}

TEST(FoldHosts, ExpandsToTheSameHosts) {
  std::mt19937 random(1);
  const std::vector<std::string> patterns = {"gpu#",          "rack#n#", "#a",
                                             "10.0.#.#:7500", "n#:7#",   "[fd00::#]:7",
                                             "a#-b#.c#",      "login",   "big1234567890123456#"};
  for (int round = 0; round < 200; ++round) {
    std::vector<std::string> names(1 + random() % 60);
    const unsigned largest = 2 + random() % 30;
    for (std::string& name : names) {
      for (const char c : patterns[(round + random() % 3) % patterns.size()]) {
        const int width = random() % 4 == 0 ? 1 + static_cast<int>(random() % 3) : 1;
        name += c == '#' ? absl::StrFormat("%0*d", width, random() % largest) : std::string(1, c);
      }
    }
    const std::string folded = FoldHosts(names);
    ASSERT_EQ(AddressesIn({folded}), AddressesIn(names)) << folded;
  }
}

TEST(FoldHosts, ABriefListIsShortAndCountsTheRest) {
  EXPECT_EQ(BriefHosts({"gpu02", "gpu01", "gpu02"}), "gpu01, gpu02");
  std::vector<std::string> odd;
  std::set<int32_t> ranks;
  for (int i = 1; i < 2000; i += 2) {
    odd.push_back(absl::StrFormat("gpu%04d", i));
    ranks.insert(i);
  }
  EXPECT_THAT(BriefHosts(odd), testing::EndsWith(",0059,0061] and 969 more"));
  EXPECT_THAT(BriefRanks(ranks), testing::EndsWith(",29,31 and 984 more"));
  EXPECT_EQ(BriefRanks({0, 1, 2, 5}), "0-2,5");
}

TEST(FoldLines, LeavesAFewAsTheyAre) {
  std::vector<std::string> lines = Numbered("gpu#: failed: down", 1, 4);
  lines.insert(lines.begin() + 1, {"gpu1 pid 7: failed: down", "a warning"});
  EXPECT_EQ(FoldLines(lines), lines);
}

TEST(FoldLines, NamesTheHostsAndRanksThatShareALine) {
  std::vector<std::string> lines = {"first"};
  for (int rank = 0; rank < 80; ++rank) {
    if (rank % 8 == 0) lines.push_back(absl::StrFormat("gpu%02d: partial: cut off", rank / 8));
    lines.push_back(absl::StrFormat("gpu%02d rank %d (pid %d): got signal %d", rank / 8, rank,
                                    rank + 40, rank == 9 ? 11 : 15));
  }
  EXPECT_THAT(FoldLines(lines), testing::ElementsAre("first", "gpu[00-09]: partial: cut off",
                                                     "gpu[00-09] ranks 0-8,10-79: got signal 15",
                                                     "gpu01 rank 9 (pid 49): got signal 11"));
}

TEST(FoldLines, SaysWhoseFiguresItShows) {
  EXPECT_THAT(
      FoldLines(Numbered("n#: cannot reach 10.0.0.#:7431", 1, 9)),
      testing::ElementsAre("n[1-9]: cannot reach 10.0.0.1:7431 (of n1; the others are alike)"));
  EXPECT_THAT(
      FoldLines(Numbered("n pid #: lost # events", 2, 9)),
      testing::ElementsAre("n 8 processes: lost 2 events (of n pid 2; the others are alike)"));
  EXPECT_THAT(
      FoldLines(Numbered("host-#.chunks is cut short: it has # bytes", 2, 9)),
      testing::ElementsAre("host-2.chunks is cut short: it has 2 bytes (and 7 more like it)"));
}

}  // namespace
}  // namespace planetrace
