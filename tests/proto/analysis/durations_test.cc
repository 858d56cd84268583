#include "proto/analysis/durations.h"

#include <gmock/gmock.h>

#include <cmath>
#include <random>

namespace planetrace::analysis {
namespace {

TEST(Durations, PercentilesAreExactForFewAndCloseForMany) {
  std::mt19937 random(1);
  for (const auto& [count, bytes, error] :
       {std::tuple{300, 1 << 20, 0.0}, {50'000, 1 << 20, 0.01}, {50'000, 0, 0.5}}) {
    MemoryBudget budget{bytes};
    Durations durations;
    std::vector<int64_t> values(count);
    for (int64_t& ps : values) {
      ps = std::llround(std::lognormal_distribution<>(16, 2)(random));
      durations.Add(ps, budget);
    }
    std::sort(values.begin(), values.end());
    for (const int percent : {50, 99}) {
      const double exact_ns = ToNs(values[count * percent / 100 - 1]);
      EXPECT_NEAR(durations.PercentileNs(percent), exact_ns, error * exact_ns);
    }
    EXPECT_GE(budget.bytes, std::min(bytes, 0) - 256);
  }
}

TEST(Durations, MergedPartsEqualTheWhole) {
  std::mt19937 random(1);
  for (int round = 0; round < 50; ++round) {
    MemoryBudget budget;
    Durations whole;
    Durations merged;
    for (int i = 0; i < 4; ++i) {
      Durations part;
      std::lognormal_distribution<> lengths(10.0 + static_cast<double>(random() % 10), 1);
      for (auto left = 1 + random() % (round % 2 == 0 ? 150 : 1000); left > 0; --left) {
        const int64_t ps = std::llround(lengths(random));
        part.Add(ps, budget);
        whole.Add(ps, budget);
      }
      merged.Merge(part, budget);
    }
    EXPECT_EQ(merged.count(), whole.count());
    EXPECT_EQ(merged.total_ns(), whole.total_ns());
    for (const int percent : {1, 50, 99, 100}) {
      EXPECT_EQ(merged.PercentileNs(percent), whole.PercentileNs(percent));
    }
  }
}

TEST(Durations, ACoarsePartMergesIntoAFineWhole) {
  MemoryBudget ample;
  MemoryBudget spent{0};
  Durations fine;
  Durations coarse;
  for (int64_t ns = 1; ns <= 1000; ++ns) {
    fine.Add(ns * 1000, ample);
    coarse.Add((1000 + ns) * 1000, spent);
  }
  fine.Merge(coarse, ample);
  EXPECT_NEAR(fine.PercentileNs(25), 500, 25);
  EXPECT_NEAR(fine.PercentileNs(75), 1500, 75);
}

}  // namespace
}  // namespace planetrace::analysis
