#include "server/history/progress_tracker.h"

#include <gmock/gmock.h>

#include "proto/xplane/chunk_builder.h"
#include "proto/xplane/sample.h"
#include "proto/xplane/stack_table_builder.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

// Times here are milliseconds.
class Tracked : public testing::Test {
 protected:
  void Put(LineKind kind, int64_t start, int64_t end, absl::string_view name,
           const std::vector<NamedStat>& stats = {}, int64_t thread = 1) {
    constexpr int64_t kPsPerMs = 1000 * kNsPerMs;
    builder_.Add(builder_.RunOf({.id = thread, .kind = kind}), start * kPsPerMs,
                 (end - start) * kPsPerMs, name, stats);
  }
  void Step(int64_t ms, LineKind kind = LineKind::kSteps) {
    Put(kind, now_, now_ + ms, "step", {{stat::kStepNumber, StatValue::Int(++number_)}});
    now_ += ms;
  }
  void Stay(int64_t ms, const std::vector<StackFrame>& frames, absl::string_view call = "") {
    Put(LineKind::kSamples, now_, now_ + ms, call.empty() ? "running" : "blocked",
        StatsOf({.stack = stacks_.StackOf(frames), .system_call = call}));
    now_ += ms;
  }
  v1::Progress Progress() {
    builder_.chunk().stacks = stacks_.Finish();
    tracker_.Add(builder_.Finish());
    return tracker_.Describe(now_ * kNsPerMs);
  }

  ChunkBuilder builder_{kHostPlane};
  StackTableBuilder stacks_;
  ProgressTracker tracker_{1};
  int64_t now_ = 1000;
  int64_t number_ = 0;
};

TEST_F(Tracked, KnowsTheUsualTheLongestAndTheSlowSteps) {
  Step(60'000);
  for (int i = 0; i < 10; ++i) Step(100);
  Step(1500);
  Put(LineKind::kPauses, now_, now_ + 8000, kCompilation);
  Step(9000);
  Step(100);
  const v1::Progress progress = Progress();
  EXPECT_EQ(progress.usual_step_ns(), 100 * kNsPerMs);
  EXPECT_EQ(progress.longest_step_ns(), 1500 * kNsPerMs);
  EXPECT_EQ(progress.last_step().number(), 14);
  EXPECT_EQ(progress.progress_ns(), now_ * kNsPerMs);
  ASSERT_EQ(progress.slow_steps_size(), 2);
  EXPECT_EQ(progress.slow_steps(0).number(), 12);
  EXPECT_TRUE(progress.slow_steps(1).has_compilation());
}

TEST_F(Tracked, APhaseInsideAnotherCountsOnce) {
  for (int i = 0; i < 5; ++i) {
    Put(LineKind::kPhases, now_, now_ + 20, kLoadingPhase);
    Put(LineKind::kPhases, now_ + 30, now_ + 80, kBackwardPhase);
    Progress();
    Put(LineKind::kPhases, now_ + 20, now_ + 100, kOptimizerPhase);
    Step(100);
  }
  const auto shares = Progress().phase_shares();
  EXPECT_NEAR(shares.at("loading"), 0.2, 1e-9);
  EXPECT_NEAR(shares.at("backward"), 0.5, 1e-9);
  EXPECT_NEAR(shares.at("optimizer"), 0.3, 1e-9);
}

TEST_F(Tracked, CollectionsCutEventsAndOtherThreadsCollectivesAreNoProgress) {
  const NamedStat collective{stat::kCollective, StatValue::Text("all_reduce")};
  Step(100);
  Put(LineKind::kCollectives, now_, now_ + 5, "all_reduce", {collective});
  Put(LineKind::kCollectives, now_, now_ + 50, "all_reduce", {collective}, /*thread=*/2);
  Put(LineKind::kPauses, now_, now_ + 60, kGarbageCollection);
  Put(LineKind::kPhases, now_, now_ + 70, kBackwardPhase, {{stat::kCut, StatValue::Text("exit")}});
  EXPECT_EQ(Progress().progress_ns(), (now_ + 5) * kNsPerMs);
}

TEST_F(Tracked, ASpinningWaitIsNotBusyButMovingCodeAndWritingAre) {
  const StackFrame wait{.function = "train", .line = 5};
  for (const char* native : {"poll", "query", "yield"}) {
    Stay(1000, {wait, {FrameKind::kNative, native, "/lib/libcuda.so.1"}});
  }
  EXPECT_EQ(Progress().busy_share(), 0);
  for (int line = 1; line <= 4; ++line) Stay(1000, {wait, {.function = "save", .line = line}});
  EXPECT_EQ(Progress().busy_share(), 0.75);
  Stay(5000, {wait}, "fsync");
  EXPECT_EQ(Progress().busy_share(), 1);
  Stay(5000, {wait, {FrameKind::kNative, "deflate", "/lib/libz.so.1"}});
  EXPECT_EQ(Progress().busy_share(), 1);
  now_ += 20'000;
  EXPECT_EQ(Progress().busy_share(), 0);
}

TEST_F(Tracked, APauseBetweenMarkedStepsCountsAndAVeryLongOneOnlyOnceItRecurs) {
  for (int i = 0; i < 10; ++i) Step(100, LineKind::kScopes);
  for (const int64_t expected_ms : {300'000, 3'600'100}) {
    now_ += 3'600'000;
    Step(100, LineKind::kScopes);
    EXPECT_EQ(Progress().longest_step_ns(), expected_ms * kNsPerMs);
  }
}

}  // namespace
}  // namespace planetrace
