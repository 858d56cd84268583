#include "tracer/cuda/cupti_scale.h"

#include <gtest/gtest.h>

#include <random>
#include <thread>

namespace planetrace::agent {
namespace {

constexpr uint64_t kCuptiEpochNs = 1'800'000'000'000'000'000;
constexpr uint64_t kPairPeriodNs = 100'000'000;

TEST(CuptiScaleTest, IsRightToAMillisecondOrSaysNothingWhereverTheClockJumps) {
  std::mt19937_64 random(1);  // NOLINT(cert-msc51-cpp)
  for (int round = 0; round < 200; ++round) {
    const double ticks_per_ns = 0.025 * static_cast<double>(1 + random() % 160);
    const auto ticks_at = [&](uint64_t ns) {
      return static_cast<uint64_t>(static_cast<double>(ns) * ticks_per_ns);
    };
    const uint64_t jumps_at = 1 + random() % 12;
    const uint64_t jump_ns = (1 + random() % 1000) * 2'000'000;
    const auto cupti_at = [&](uint64_t ns) {
      return kCuptiEpochNs + ns + (ns >= jumps_at * kPairPeriodNs ? jump_ns : 0);
    };
    CuptiScale scale{};
    for (uint64_t pair = 1; pair <= 20; ++pair) {
      const uint64_t now_ns = pair * kPairPeriodNs;
      scale.AddPair(ticks_at(now_ns + random() % 5000), cupti_at(now_ns));
      const uint64_t earlier_ns = random() % now_ns;
      if (const std::optional<uint64_t> ticks = scale.TicksOf(cupti_at(earlier_ns))) {
        ASSERT_NEAR(static_cast<double>(*ticks) / ticks_per_ns, static_cast<double>(earlier_ns),
                    1e6);
      }
    }
    EXPECT_TRUE(scale.TicksOf(cupti_at(19 * kPairPeriodNs)));
    EXPECT_FALSE(scale.TicksOf(cupti_at(200 * kPairPeriodNs)));
    scale.Clear();
    EXPECT_FALSE(scale.TicksOf(cupti_at(19 * kPairPeriodNs)));
  }
}

TEST(CuptiScaleTest, AnswersWhileAnotherThreadAddsPairs) {
  CuptiScale scale{};
  const auto add_pairs = [&scale](uint64_t first, uint64_t last) {
    for (uint64_t pair = first; pair <= last; ++pair) {
      scale.AddPair(2 * pair * kPairPeriodNs, kCuptiEpochNs + pair * kPairPeriodNs);
    }
  };
  add_pairs(0, 2);
  const std::jthread adder(add_pairs, 3, 20'000);
  for (int i = 0; i < 20'000; ++i) ASSERT_EQ(scale.TicksOf(kCuptiEpochNs + 500), 1000);
}

}  // namespace
}  // namespace planetrace::agent
