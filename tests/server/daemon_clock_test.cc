#include "server/recording/daemon_clock.h"

#include <gtest/gtest.h>

#include <random>

#include "tests/server/simulation.h"

namespace planetrace {
namespace {

class DaemonClockTest : public testing::Test {
 protected:
  // In ppm, over the next five seconds.
  double RateError() {
    const int64_t before_ns = clock_.NowNs();
    machine_.Sleep(absl::Seconds(5));
    return static_cast<double>(clock_.NowNs() - before_ns - 5000 * kNsPerMs) / 5000;
  }
  void ReadEachMinuteFor(absl::Duration duration) {
    for (; duration > absl::ZeroDuration(); duration -= absl::Minutes(1)) {
      machine_.Sleep(absl::Minutes(1));
      clock_.NowNs();
    }
  }

  Simulation machine_;
  DaemonClock clock_{machine_, abi::ClockKind::kCounter};
};

TEST_F(DaemonClockTest, StartsAtTheWallClockAndRunsForAYear) {
  EXPECT_EQ(clock_.NowNs(), machine_.WallNs());
  for (int day = 0; day < 365; ++day) {
    machine_.Sleep(absl::Hours(24));
    ASSERT_NEAR(clock_.NowNs() - machine_.WallNs(), 0, 1000);
  }
}

TEST_F(DaemonClockTest, OutgrowsAPoorFirstMeasurement) {
  machine_.ticks_per_ns *= 1 + 40e-6;
  EXPECT_NEAR(RateError(), 40, 0.1);
  ReadEachMinuteFor(absl::Minutes(20));
  EXPECT_NEAR(RateError(), 0, 0.1);
}

TEST_F(DaemonClockTest, ALongRestSavesUpNoChangeOfRate) {
  machine_.ticks_per_ns *= 1 + 40e-6;
  machine_.Sleep(absl::Hours(1));
  for (int i = 0; i < 6; ++i) EXPECT_NEAR(RateError(), 40, 1.6);
}

TEST_F(DaemonClockTest, ARefreshNeitherStepsNorMovesTimesThatWereWorkedOut) {
  std::mt19937 random(1);
  DaemonClock::Reading last = clock_.Read();
  for (int i = 0; i < 20'000; ++i) {
    machine_.ticks_per_ns = 2 * (1 + (static_cast<double>(random() % 1000) - 500) * 1e-6);
    const uint64_t last_ticks = machine_.ticks;
    machine_.Sleep(absl::Milliseconds(1 + random() % 900));
    const DaemonClock::Reading now = clock_.Read();
    ASSERT_GT(now.now_ns, last.now_ns);
    // Two threads may each hold one of the scales. They differ only by rounding.
    ASSERT_NEAR(now.scale.NsOf(last_ticks) - last.now_ns, 0, 2);
    ASSERT_NEAR(last.scale.NsOf(machine_.ticks) - now.now_ns, 0, 2);
    ASSERT_NEAR(now.scale.ns_per_tick / last.scale.ns_per_tick, 1, 0.6e-6);
    ASSERT_NEAR(static_cast<int64_t>(now.scale.TicksOf(now.now_ns) - machine_.ticks), 0, 4);
    last = now;
  }
}

TEST_F(DaemonClockTest, SettingTheWallClockChangesOnlyTheShift) {
  EXPECT_EQ(clock_.ShiftToWallNs(), 0);
  const int64_t before_ns = clock_.NowNs();
  machine_.wall_step_ns = -3'600'000 * kNsPerMs;
  machine_.Sleep(absl::Minutes(1));
  EXPECT_EQ(clock_.NowNs() - before_ns, 60'000 * kNsPerMs);
  EXPECT_EQ(clock_.ShiftToWallNs(), machine_.wall_step_ns);
}

TEST_F(DaemonClockTest, ASuspendLeavesTheRateAlone) {
  ReadEachMinuteFor(absl::Minutes(5));
  machine_.ticks +=
      uint64_t{2} * 30'000 * kNsPerMs;  // The counter runs on, and the steady clock not.
  ReadEachMinuteFor(absl::Minutes(30));
  EXPECT_NEAR(RateError(), 0, 0.01);

  const int64_t before_ns = clock_.NowNs();
  machine_.ticks = 0;  // Or it starts again.
  machine_.Sleep(absl::Seconds(1));
  EXPECT_NEAR(clock_.NowNs() - before_ns, 1000 * kNsPerMs, 2);
  EXPECT_NEAR(RateError(), 0, 0.01);
}

TEST_F(DaemonClockTest, FollowsTheCounterOfAnotherMachine) {
  machine_.ticks_per_ns = 3.1;
  ReadEachMinuteFor(absl::Minutes(4));
  EXPECT_NEAR(RateError(), 0, 0.01);
}

}  // namespace
}  // namespace planetrace
