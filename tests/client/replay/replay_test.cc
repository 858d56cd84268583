#include "client/replay/replay.h"

#include <random>

#include "client/replay/what_if.h"
#include "tests/client/replay/lockstep_job.h"

namespace planetrace::report {
namespace {

struct Replayed {
  explicit Replayed(MadeJob& job)
      : profile(*job.TryScan()),
        graph(BuildJobGraph(*profile, profile->jobs[0], {INT64_MIN, INT64_MAX})) {}

  double StepUs(const Times& times) const { return ReplayStepNs(graph, times) / 1000; }
  double StepUsWithout(int lane, double us) const {
    Times times = graph.measured;
    TakeOutWork(
        graph, [&](const RankStep& step) { return step.lane == lane ? 1000 * us : 0; }, times);
    return StepUs(times);
  }
  double WorkUs(int lane, int step) const {
    return graph.measured.TotalOf(graph.lanes.at(lane).steps.at(step)) / 1000;
  }

  std::unique_ptr<Profile> profile;
  JobGraph graph;
};

TEST(Replay, GivesTheExampleInItsHeader) {
  MadeJob job;
  const auto work_us = [](int rank, int) { return std::array{4000, 8000, 3000}[rank]; };
  LockstepJob{.ranks = 3, .group_size = 3, .work_us = work_us}.AddTo(job);
  const Replayed replayed(job);
  EXPECT_NEAR(replayed.StepUs(replayed.graph.measured), 10'000, 1);
  EXPECT_NEAR(replayed.StepUsWithout(1, 4000), 6000, 1);
  EXPECT_NEAR(replayed.StepUsWithout(0, 4000), 10'000, 1);
}

TEST(Replay, GivesBackTheMeasuredTimeAndNeverLosesByLessWorkWhateverTheClocks) {
  for (unsigned seed = 0; seed < 16; ++seed) {
    const auto draw = [seed](int a, int b, int most) {
      std::seed_seq mixed{seed, static_cast<unsigned>(a), static_cast<unsigned>(b)};
      return static_cast<int64_t>(std::minstd_rand(mixed)() % most);
    };
    const LockstepJob made{
        .ranks = 4 + 2 * static_cast<int>(seed % 2),
        .steps = 8,
        .work_us = [&](int rank, int step) { return 2000 + draw(rank, step, 20'000); },
        .skew_us = [&](int rank) { return draw(rank, -1, 50'000); },
        .clock_bound_ns = seed % 4 < 2 ? kUnknownBound : 50'000'000};
    MadeJob job;
    made.AddTo(job);
    const Replayed replayed(job);
    const double step_us = made.TotalUs() / made.steps;
    EXPECT_NEAR(replayed.StepUs(replayed.graph.measured), step_us, step_us / 200) << seed;
    for (int rank = 0; rank < made.ranks; ++rank) {
      EXPECT_NEAR(replayed.WorkUs(rank, 3), made.work_us(rank, 3), 1) << seed;
      LockstepJob lighter = made;
      lighter.work_us = [&](int other, int step) {
        return made.work_us(other, step) - (other == rank ? 1500 : 0);
      };
      EXPECT_NEAR(replayed.StepUsWithout(rank, 1500), lighter.TotalUs() / made.steps, step_us / 200)
          << seed;
    }
  }
}

TEST(Replay, ACollectiveUnderAKernelIsNoWaitButOneThatAKernelOnlyTouchesIs) {
  MadeJob job;
  for (int rank = 0; rank < 2; ++rank) {
    job.AddRank(rank);
    for (int step = 0; step < 4; ++step) {
      const int64_t now = 20'000 * step;
      job.AddStep(100 + step, now, 20'000);
      job.Add(LineKind::kStream, now, 10'000, "gemm");
      AddKernelCall(job, now + 2000, now + 8000, "AllReduce", 1,
                    {Int(stat::kCollectiveSequence, step)});
      AddKernelCall(job, now + 10'000, now + 19'000, "AllGather", 1,
                    {Int(stat::kCollectiveSequence, step)});
      job.Add(LineKind::kStream, now + 18'990, 1010, "adam");
    }
  }
  const Replayed replayed(job);
  EXPECT_NEAR(replayed.WorkUs(0, 1), 11'010, 1);
  EXPECT_EQ(replayed.profile->processes[0].steps[1].collective_ps, 8'990'000'000);
}

TEST(Replay, GpusThatResumeTogetherAreWaitingThoughNoCallShowsIt) {
  MadeJob job;
  const auto work_us = [](int rank, int step) {
    return rank == 0 ? 60'000 : 20'000 + 3000 * ((rank + step) % 3);
  };
  LockstepJob{.group_size = 4,
              .work_us = work_us,
              .transfer_us = [](int, int) { return 3000; },
              .records_group = false}
      .AddTo(job);
  const Replayed replayed(job);
  EXPECT_NEAR(replayed.WorkUs(1, 2), 20'000, 1);
  EXPECT_NEAR(replayed.StepUsWithout(0, 40'000), 30'000, 1);
}

TEST(Replay, CallsThatWaitForEachOtherInACircleStillEnd) {
  MadeJob job;
  for (int rank = 0; rank < 2; ++rank) {
    job.AddHost(absl::StrCat("node-", rank), kUnknownBound);
    job.AddRank(rank);
    for (int step = 0; step < 2; ++step) {
      const int64_t now = 10'000 * step;
      job.AddStep(100 + step, now, 10'000);
      AddKernelCall(job, now + 1000, now + 2000, "AllReduce", 1 + rank,
                    {Int(stat::kCollectiveSequence, step)});
      AddKernelCall(job, now + 8000, now + 9000, "AllReduce", 2 - rank,
                    {Int(stat::kCollectiveSequence, step)});
    }
  }
  const Replayed replayed(job);
  EXPECT_EQ(replayed.graph.order.size(), replayed.graph.nodes.size());
  EXPECT_THAT(job.View({"summary"}).notes,
              testing::Contains(testing::HasSubstr("so it misses something")));
}

}  // namespace
}  // namespace planetrace::report
