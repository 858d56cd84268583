// Which steps a capture of steps keeps, and how long it waits for them.
#include <gmock/gmock.h>

#include <random>

#include "client/steps/step_follower.h"
#include "proto/xplane/vocabulary.h"
#include "tests/support/session_builder.h"

namespace planetrace {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

StepList EvenSteps(int64_t first, int64_t count, int64_t lag_ns, int64_t epoch = INT64_MAX) {
  StepList list{.origin = analysis::StepOrigin::kMarker};
  for (int64_t i = first; i < first + count; ++i) {
    list.steps.push_back({i % epoch, i * 1000 + lag_ns, (i + 1) * 1000 + lag_ns});
  }
  return list;
}

TEST(CommonSteps, AreTheFirstThatEveryRankHasAlsoWhereNumbersComeRoundOrAreLocal) {
  const v1::HostClock clock;
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const bool are_local = seed % 3 == 0;
    const int64_t epoch = seed % 3 == 1 ? 7 : INT64_MAX;
    std::vector<StepList> lists(1 + random() % 4);
    int64_t latest_first = 0;
    for (StepList& list : lists) {
      const auto first = static_cast<int64_t>(random() % 5);
      latest_first = std::max(latest_first, first);
      list = EvenSteps(first, 30, static_cast<int64_t>(random() % 400), epoch);
      list.has_local_numbers = are_local;
      for (RecordedStep& step : list.steps) step.number -= are_local ? first : 0;
    }
    std::vector<RankSteps> ranks;
    ranks.reserve(lists.size());
    for (const StepList& list : lists) ranks.push_back({&list, &clock});
    const size_t count = 1 + random() % 20;
    const std::vector<StepList> common = FindCommonSteps(ranks, count);
    for (const StepList& list : common) {
      ASSERT_EQ(list.steps.size(), count) << seed;
      for (size_t i = 0; i < count; ++i) {
        EXPECT_EQ(list.steps[i].start_ns / 1000, latest_first + static_cast<int64_t>(i)) << seed;
        EXPECT_EQ(list.steps[i].number, common[0].steps[i].number) << seed;
      }
    }
  }
}

// One rank, whose events arrive at the times that a test says, in seconds since the start.
class FollowedJob {
 public:
  explicit FollowedJob(bool has_time_limit = false)
      : follower_(session_.path(), /*count=*/3, has_time_limit) {
    session_.AddHost("node");
    session_.AddProcess(100, /*rank=*/0).set_job("train");
    IsOverAt(0);
  }

  void Add(LineKind kind, int64_t start_s, int64_t end_s, const std::vector<NamedStat>& stats) {
    ChunkBuilder plane(kind == LineKind::kStream ? "/device:GPU:0" : kHostPlane);
    plane.Add(plane.RunOf({100, kind, "", TimeAt(start_s)}), 0, (end_s - start_s) * kSecond * 1000,
              kind == LineKind::kPhases ? kLoadingPhase : "event", stats);
    session_.AddChunk(plane.Finish());
  }
  void AddStep(int64_t number, int64_t start_s, int64_t end_s) {
    Add(LineKind::kSteps, start_s, end_s, {{stat::kStepNumber, StatValue::Int(number)}});
  }
  bool IsOverAt(int64_t seconds) {
    return follower_.Follow(session_.manifest(), {&status, 1}, TimeAt(seconds));
  }
  std::vector<std::string> Warnings() {
    follower_.Finish({&status, 1}, session_.manifest());
    return {session_.manifest().warnings().begin(), session_.manifest().warnings().end()};
  }

  static constexpr int64_t kSecond = 1'000'000'000;
  HostStepStatus status;

 private:
  static int64_t TimeAt(int64_t seconds) { return SessionBuilder::kStartNs + seconds * kSecond; }

  SessionBuilder session_;
  StepFollower follower_;
};

TEST(StepFollower, GivesUpOnAJobThatMakesNoStepUnlessTheUserSetTheLimit) {
  FollowedJob job;
  EXPECT_FALSE(job.IsOverAt(29));
  EXPECT_TRUE(job.IsOverAt(30));
  EXPECT_THAT(job.Warnings(), ElementsAre(HasSubstr("the job train made no whole step: it came")));
  EXPECT_FALSE(FollowedJob(/*has_time_limit=*/true).IsOverAt(100'000));
}

TEST(StepFollower, WaitsForFiveStepsAtTheJobsPace) {
  FollowedJob job;
  job.status.usual_step_ns[1] = 600 * FollowedJob::kSecond;
  EXPECT_FALSE(job.IsOverAt(1100));
  job.AddStep(7, 500, 1200);
  EXPECT_FALSE(job.IsOverAt(1200));
  EXPECT_FALSE(job.IsOverAt(1200 + 3499));
  EXPECT_TRUE(job.IsOverAt(1200 + 3500));
  EXPECT_THAT(job.Warnings(), ElementsAre(HasSubstr("made only 1 of 3 steps")));
}

TEST(StepFollower, TheBatchesOfOneLongStepAreSignsOfWorkAndNoSteps) {
  FollowedJob job;
  job.status.stepping = {1};
  for (int64_t i = 1; i <= 12; ++i) {
    job.Add(LineKind::kPhases, 50 * i - 1, 50 * i, {{"count", StatValue::Int(i)}});
    EXPECT_FALSE(job.IsOverAt(50 * i));
  }
  EXPECT_FALSE(job.IsOverAt(659));
  EXPECT_TRUE(job.IsOverAt(660));
}

TEST(StepFollower, WaitsUntilTheGpuHasComePastTheLastStep) {
  FollowedJob job;
  const auto id = [](int64_t value) {
    return std::vector<NamedStat>{{stat::kCorrelationId, StatValue::Int(value)}};
  };
  for (int64_t i = 0; i < 4; ++i) {
    job.AddStep(i, i, i + 1);
    job.Add(LineKind::kCudaApi, i, i, id(i + 1));
  }
  job.Add(LineKind::kStream, 3, 4, id(2));
  EXPECT_FALSE(job.IsOverAt(4));
  job.Add(LineKind::kStream, 5, 6, id(4));
  EXPECT_TRUE(job.IsOverAt(6));
  EXPECT_THAT(job.Warnings(), ElementsAre());
}

}  // namespace
}  // namespace planetrace
