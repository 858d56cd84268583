#include "proto/analysis/rank_list.h"

#include <gmock/gmock.h>

#include <random>

#include "tracer/abi/rank_list.h"

namespace planetrace::analysis {
namespace {

std::string RankListOf(const std::vector<int>& ranks, size_t capacity = 1 << 16) {
  std::vector<char> buffer(capacity);
  return std::string(abi::FormatRankList(ranks, buffer));
}

TEST(RankList, IsShortForTheGroupsOfAMesh) {
  EXPECT_EQ(RankListOf({0, 1, 2, 3, 8}), "0-3,8");
  EXPECT_EQ(RankListOf({1, 3, 5, 7}), "1,3,5,7");
  EXPECT_EQ(RankListOf({1, 9, 17, 25, 33, 41, 49, 57}), "1-57:8");
  EXPECT_EQ(RankListOf({2, 1, 0}), "2,1,0");
  EXPECT_EQ(RankListOf({1, 3, 5, 7}, /*capacity=*/40), "");
}

TEST(RankList, ReadsBackAsWritten) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::vector<int> ranks;
    for (size_t runs = 1 + random() % 5; runs > 0; --runs) {
      const auto first = static_cast<int>(random() % 1000 + 100);
      const int step = static_cast<int>(random() % 6) - 1;
      const auto count = static_cast<int>(1 + random() % 12);
      for (int i = 0; i < count; ++i) ranks.push_back(first + i * step);
    }
    EXPECT_EQ(ParseRankList(RankListOf(ranks)), ranks);
  }
}

TEST(RankList, RefusesWhatIsMalformedOrHuge) {
  for (const char* text :
       {"", "1,", "3-1", "0-8:0", "a", "-1", "1:2", "0-999999999", "9999999999"}) {
    EXPECT_THAT(ParseRankList(text), testing::IsEmpty()) << text;
  }
}

}  // namespace
}  // namespace planetrace::analysis
