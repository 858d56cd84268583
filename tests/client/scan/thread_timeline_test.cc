#include "proto/scan/thread_timeline.h"

#include <gtest/gtest.h>

#include <random>

namespace planetrace::report {
namespace {

constexpr StackId kLongStack = 9;

// A quarter of the short rows are of stack 1, and they are three times as long as the others.
std::vector<SampleRow> RandomRows(std::mt19937& random, size_t count) {
  std::vector<SampleRow> rows;
  rows.reserve(count);
  int64_t now_ps = 0;
  for (size_t i = 0; i < count; ++i) {
    const StackId stack = i == count / 3 ? kLongStack : 1 + random() % 4;
    const int64_t ps = stack == kLongStack ? 1'000'000 : stack == 1 ? 30 : 10;
    rows.push_back({{now_ps, now_ps + ps}, {stack}});
    now_ps += ps + (random() % 50 == 0 ? 7 : 0);
  }
  return rows;
}

int64_t PsOf(const std::vector<SampleRow>& rows, StackId stack = kNoStack) {
  int64_t ps = 0;
  for (const SampleRow& row : rows)
    ps += stack == kNoStack || row.key.stack == stack ? row.ps() : 0;
  return ps;
}

TEST(ThreadTimeline, ThinningKeepsTheOrderTheSharesTheLongRowsAndTheLatest) {
  std::mt19937 random(1);
  for (int round = 0; round < 20; ++round) {
    const std::vector<SampleRow> all = RandomRows(random, 20'000 + random() % 20'000);
    const size_t limit = 2000 + random() % 4000;
    std::vector<SampleRow> rows = all;
    ThinRows(rows, limit);
    EXPECT_LE(rows.size(), limit);
    EXPECT_GE(rows.size(), limit / 4);
    for (size_t i = 1; i < rows.size(); ++i) ASSERT_LE(rows[i - 1].end_ps, rows[i].start_ps);
    EXPECT_EQ(PsOf(rows), PsOf(all));
    EXPECT_EQ(PsOf(rows, kLongStack), PsOf(all, kLongStack));
    EXPECT_NEAR(PsOf(rows, 1), PsOf(all, 1), PsOf(all, 1) / 8.0);
    EXPECT_TRUE(std::equal(all.rbegin(), all.rbegin() + 100, rows.rbegin(), [](auto& a, auto& b) {
      return a.start_ps == b.start_ps && a.end_ps == b.end_ps && a.key == b.key;
    }));
  }
}

TEST(ThreadTimeline, AnyNumberOfThreadsFitsAndTheDriverStays) {
  std::mt19937 random(2);
  for (int round = 0; round < 30; ++round) {
    std::vector<ThreadTimeline> threads(1 + random() % 200);
    for (ThreadTimeline& thread : threads) thread.rows = RandomRows(random, 1 + random() % 300);
    threads.back().drives_job = true;
    const int64_t end_ps = threads.back().rows.back().end_ps;
    const size_t limit = 16 + random() % 3000;
    FitTimelines(threads, limit);
    size_t rows = 0;
    for (const ThreadTimeline& thread : threads) rows += thread.rows.size();
    EXPECT_LE(rows + threads.size(), limit);
    const auto driver = std::ranges::find(threads, true, &ThreadTimeline::drives_job);
    ASSERT_NE(driver, threads.end());
    EXPECT_EQ(driver->rows.back().end_ps, end_ps);
  }
}

TEST(ThreadTimeline, TheLongestCallsAreKeptInOrder) {
  std::mt19937 random(3);
  LongestCalls longest;
  for (int64_t i = 0; i < 100'000; ++i) {
    const int64_t ps =
        (i % 1000 == 0 ? 1000 : 2 + static_cast<int64_t>(random() % 500)) * 1'000'000'000;
    if (longest.Wants(ps)) longest.Add({{i, i + ps}});
  }
  const std::vector<TimedCall> calls = longest.Take();
  EXPECT_LT(calls.size(), LongestCalls::kMaxCalls);
  EXPECT_TRUE(std::ranges::is_sorted(calls, {}, &TimedCall::start_ps));
  EXPECT_EQ(std::ranges::count(calls, 1'000'000'000'000, &TimedCall::ps), 100);
}

}  // namespace
}  // namespace planetrace::report
