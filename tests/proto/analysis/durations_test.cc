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

}  // namespace
}  // namespace planetrace::analysis
