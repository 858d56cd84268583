#include <numeric>
#include <random>

#include "client/diagnose/slow_job/chance.h"
#include "tests/client/replay/lockstep_job.h"

namespace planetrace::report {
namespace {

// The first finding is `verdict`, and its speedup is that of running `mended` in its place.
Finding ExpectFinding(const LockstepJob& job, const LockstepJob& mended,
                      const std::string& verdict) {
  const Report report = job.Run();
  EXPECT_THAT(Verdicts(report), testing::ElementsAre(verdict));
  if (report.findings.empty()) return {};
  EXPECT_NEAR(report.findings[0].speedup.value_or(0) * mended.TotalUs() / job.TotalUs(), 1, 0.04);
  EXPECT_FALSE(report.findings[0].advice.empty());
  return report.findings[0];
}

TEST(SlowJob, ASlowRankIsNamedWithThoseThatWaitForItAndThoseThatWaitForThem) {
  const LockstepJob job{.work_us = [](int rank, int) { return rank == 2 ? 14'000 : 8000; }};
  const Finding finding = ExpectFinding(job, {}, "straggler 2");
  EXPECT_EQ(finding.cause, RootCause::kGpu);
  ASSERT_FALSE(finding.waits.empty());
  EXPECT_THAT(finding.waits[0].waiting, testing::Contains(3));
}

TEST(SlowJob, ARankThatBecameSlowLatelyIsJudgedFromThenOn) {
  const auto work_us = [](int rank, int step) { return rank == 1 && step >= 85 ? 18'000 : 8000; };
  const Report report = LockstepJob{.steps = 100, .work_us = work_us}.Run();
  ASSERT_THAT(Verdicts(report), testing::ElementsAre("straggler 1"));
  EXPECT_NEAR(report.findings[0].speedup.value_or(0), 2, 0.01);
  EXPECT_THAT(report.findings[0].evidence,
              testing::Contains(testing::HasSubstr("began with step 185")));
}

TEST(SlowJob, TwoStepsAreEnoughWhereThereIsNoNoise) {
  const auto work_us = [](int rank, int) { return rank == 3 ? 8900 : 8000; };
  ExpectFinding({.steps = 2, .work_us = work_us}, {.steps = 2}, "straggler 3");
  const Report report = LockstepJob{.steps = 1, .work_us = work_us}.Run();
  EXPECT_THAT(report.findings, testing::IsEmpty());
  EXPECT_THAT(report.verdict.not_checked, testing::Contains(testing::HasSubstr("two whole steps")));
}

TEST(SlowJob, AThirdOfTheRanksAreNamedAlsoBesideAStall) {
  const auto work_us = [](int rank, int step) {
    return (rank < 8 ? 12'000 + 50 * rank : 8000) + (rank == 15 && step == 5 ? 3000 : 0);
  };
  EXPECT_THAT(Verdicts(LockstepJob{.ranks = 24, .work_us = work_us}.Run()),
              testing::ElementsAre("straggler 0,1,2,3,4,5,6,7"));
}

TEST(SlowJob, RanksThatAreSlowByTurnsAreNamedInFewStepsOnlyIfTheyShareAHost) {
  const auto verdicts = [](int first) {
    const auto work_us = [first](int rank, int step) {
      const bool is_late = rank >= first && rank < first + 4 && rank % 4 != step % 4;
      return is_late ? 12'000 + 100 * ((rank + step) % 3)
                     : 8000 + 10 * ((rank * 7 + step * 3) % 11);
    };
    return Verdicts(
        LockstepJob{.ranks = 32, .ranks_on_host = 4, .steps = 4, .work_us = work_us}.Run());
  };
  EXPECT_THAT(verdicts(8), testing::ElementsAre("straggler 8,9,10,11"));
  EXPECT_THAT(verdicts(10), testing::Each(testing::Not(testing::StartsWith("straggler"))));
}

TEST(SlowJob, StallsAreToldWithTheirPace) {
  const auto of_one = [](int rank, int step) {
    return rank == 0 && step % 10 == 4 ? 60'000 : 8000;
  };
  const Finding finding =
      ExpectFinding({.steps = 40, .work_us = of_one}, {.steps = 40}, "slow_steps 0");
  EXPECT_EQ(finding.evidence.at(0), "4 of 40 steps are slow, one in every 10.");
  const auto of_all = [](int, int step) { return step % 10 == 4 ? 60'000 : 8000; };
  ExpectFinding({.steps = 40, .work_us = of_all}, {.steps = 40}, "slow_steps ");
}

TEST(SlowJob, CollectionsOnChangingRanksBlameNobody) {
  const auto gc_us = [](int rank, int step) {
    return step % 3 == 1 && rank == step % 4 ? 9000 : 0;
  };
  EXPECT_EQ(ExpectFinding({.gc_us = gc_us}, {}, "slow_steps ").cause, RootCause::kGc);
}

TEST(SlowJob, ALinkIsSlowBesideLikeGroupsOrItsOwnPast) {
  const auto always = [](int first, int) { return first == 2 ? 5000 : 1000; };
  const Finding finding =
      ExpectFinding({.ranks = 8, .transfer_us = always}, {.ranks = 8}, "slow_link ");
  EXPECT_EQ(finding.summary, "Transfers among ranks 2-3 are slow");
  EXPECT_THAT(finding.evidence.at(0),
              testing::HasSubstr("takes 5 ms (1.68 GB/s on the bus), against 1 ms"));
  const auto for_a_while = [](int, int step) { return step >= 10 && step < 16 ? 9000 : 1000; };
  ExpectFinding({.transfer_us = for_a_while}, {}, "slow_link ");
}

TEST(SlowJob, WithNoEndsOfCollectivesTheLastToEnterIsFound) {
  const auto work_us = [](int rank, int) { return rank == 1 ? 14'000 : 8000; };
  const LockstepJob job{.work_us = work_us, .records_ends = false};
  ExpectFinding(job, {}, "straggler 1");
  EXPECT_THAT(job.Run().notes, testing::Contains(testing::HasSubstr("when their collectives end")));
}

TEST(SlowJob, RandomLengthsAreUnevenWorkAndBlameNobody) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    std::mt19937 random(seed);
    std::vector<int64_t> lengths_us(size_t{4} * 30);
    for (int64_t& us : lengths_us)
      us = std::array{4000, 4000, 6000, 6000, 10'000, 30'000}[random() % 6];
    const auto work_us = [&](int rank, int step) { return lengths_us[4 * step + rank]; };
    const int64_t mean_us = std::accumulate(lengths_us.begin(), lengths_us.end(), int64_t{0}) / 120;
    const Report report = LockstepJob{.steps = 30, .work_us = work_us}.Run();
    ASSERT_THAT(Verdicts(report), testing::ElementsAre("uneven_work ")) << seed;
    const double even_us =
        LockstepJob{.steps = 30, .work_us = [&](int, int) { return mean_us; }}.TotalUs();
    EXPECT_NEAR(report.findings[0].speedup.value_or(0) * even_us /
                    LockstepJob({.steps = 30, .work_us = work_us}).TotalUs(),
                1, 0.1)
        << seed;
  }
}

TEST(SlowJob, ARankThatBecameSlowLatelyIsFoundBesideOneThatAlwaysWas) {
  const auto work_us = [](int rank, int step) {
    return rank == 0 ? 8800 : rank == 3 && step >= 85 ? 12'000 : 8000;
  };
  EXPECT_THAT(Verdicts(LockstepJob{.ranks = 8, .steps = 100, .work_us = work_us}.Run()),
              testing::Contains("straggler 3"));
}

TEST(SlowJob, CollectionsThatAGpuWorksThroughCostNothing) {
  MadeJob job;
  job.AddRank(0);
  for (int64_t step = 0; step < 20; ++step) {
    job.AddStep(100 + step, 30'000 * step, 30'000);
    job.Add(LineKind::kStream, 30'000 * step, 30'000, "gemm");
    if (step % 3 == 0)
      job.Add(LineKind::kPauses, 30'000 * step, 9000, std::string(kGarbageCollection));
  }
  EXPECT_THAT(job.View({"summary"}).findings, testing::IsEmpty());
}

TEST(SlowJob, StepsThatHoldTheUpdateOfSeveralBatchesAreNotSlow) {
  MadeJob job;
  for (int rank = 0; rank < 2; ++rank) {
    job.AddRank(rank);
    for (int64_t step = 0, now = 0; step < 24; ++step) {
      const bool updates = step % 4 == 3;
      if (updates) job.Add(LineKind::kTorch, now + 10'000, 20'000, "gloo:all_reduce");
      const int64_t us = updates ? 40'000 : 10'000;
      job.AddStep(100 + step, std::exchange(now, now + us), us);
    }
  }
  EXPECT_THAT(job.View({"summary"}).findings, testing::IsEmpty());
}

TEST(SlowJob, ACheckpointBetweenEpochsIsOfTheRankThatWritesIt) {
  MadeJob job;
  for (int rank = 0; rank < 3; ++rank) {
    job.AddRank(rank);
    for (int64_t step = rank == 2 ? 10 : 7, now = step * 10'000; step < 30; ++step) {
      const int64_t pause_us = step == 20 ? 2'000'000 : 0;
      const int64_t late_us = rank == 0 ? pause_us : 0;
      job.AddStep(10 + step % 10, now + late_us, 10'000 + pause_us - late_us);
      job.Add(LineKind::kTorch, now + late_us + 9000, 1000 + pause_us - late_us, "gloo:all_reduce");
      now += 10'000 + pause_us;
    }
  }
  const Report report = job.View({"summary"});
  EXPECT_THAT(Verdicts(report), testing::ElementsAre("slow_steps 0"));
  EXPECT_THAT(report.verdict.checked,
              testing::Contains(testing::StartsWith("Stragglers: 3 processes")));
}

TEST(SlowJob, ARankWhoseBackendLacksACoreIsNamedUnlessAllDo) {
  for (const bool all_do : {false, true}) {
    MadeJob job;
    for (int rank = 0; rank < 4; ++rank) {
      job.AddRank(rank);
      for (int64_t step = 0; step < 30; ++step) {
        const int64_t now = 20'000 * step;
        job.AddStep(100 + step, now, 20'000);
        job.Add(LineKind::kTorch, now + 10'000, 10'000, "gloo:all_reduce");
        job.AddSamples(now, 20'000, "job.py:1:5 main");
        if (rank != 1 && !all_do) continue;
        job.AddSamples(now + 11'000, 6000, "libgloo.so loop",
                       {.activity = ThreadActivity::kWaitingForCore}, 7);
      }
    }
    const Report report = job.View({"summary"});
    ASSERT_EQ(Verdicts(report),
              all_do ? std::vector<std::string>() : std::vector<std::string>{"straggler 1"});
    if (all_do) continue;
    EXPECT_EQ(report.findings[0].cause, RootCause::kCpuContention);
    EXPECT_NEAR(report.findings[0].speedup.value_or(0), 20.0 / 14, 0.01);
  }
}

TEST(SlowJob, OneRanksExtraLoadingIsNotAlsoTheWholeJobs) {
  MadeJob job;
  for (int rank = 0; rank < 4; ++rank) {
    job.AddRank(rank);
    const int64_t load_us = rank == 2 ? 60'000 : 20'000;
    for (int64_t step = 0; step < 20; ++step) {
      const int64_t now = 70'000 * step;
      job.AddStep(100 + step, now, 70'000);
      job.Add(LineKind::kPhases, now, load_us, std::string(kLoadingPhase));
      job.Add(LineKind::kTorch, now + load_us + 9000, 61'000 - load_us, "gloo:all_reduce");
    }
  }
  const Report report = job.View({"summary"});
  ASSERT_THAT(Verdicts(report), testing::ElementsAre("straggler 2", "data_loading "));
  EXPECT_NEAR(report.findings[1].speedup.value_or(0), 70.0 / 50, 0.02);
}

TEST(SlowJob, OneProcessWithNoRankHasSlowStepsToo) {
  MadeJob job;
  job.AddRank(kNoRank);
  for (int64_t step = 0, now = 0; step < 20; ++step) {
    const int64_t us = step == 12 ? 210'000 : 10'000;
    job.AddStep(100 + step, std::exchange(now, now + us), us);
  }
  const Report report = job.View({"summary"});
  ASSERT_THAT(Verdicts(report), testing::ElementsAre("slow_steps "));
  EXPECT_NEAR(report.findings[0].speedup.value_or(0), 2, 0.01);
}

// Three stages of two replicas. Each step passes one batch down the stages and back, and a receive
// is posted long before its data comes. Rank 0 is in the last stage.
Report RunPipeline(const std::function<int64_t(int stage, int replica)>& pass_us) {
  const auto before_us = [&](int stage, int replica) {
    int64_t us = 0;
    for (int earlier = 0; earlier < stage; ++earlier) us += pass_us(earlier, replica) + 100;
    return us;
  };
  const int64_t step_us = 2 * std::max(before_us(3, 0), before_us(3, 1)) + 500;
  MadeJob job;
  for (int rank = 0; rank < 6; ++rank) {
    const int stage = 2 - rank / 2;
    const int replica = rank % 2;
    job.AddRank(rank).set_world_size(6);
    const auto transfer = [&](int64_t start_us, int64_t end_us, const char* name, int peer) {
      AddKernelCall(job, start_us, end_us, name, 10 + replica,
                    {Int("peer", peer), Int(stat::kCommunicatorRank, stage),
                     Int(stat::kCommunicatorSize, 3)});
    };
    for (int step = 0; step < 12; ++step) {
      const int64_t now = step * step_us;
      const int64_t us = pass_us(stage, replica);
      const int64_t forward = now + before_us(stage, replica);
      const int64_t backward =
          now + 2 * before_us(3, replica) - before_us(stage + 1, replica) - 100;
      job.AddStep(100 + step, now, step_us);
      if (stage > 0) transfer(now, forward, "Recv", stage - 1);
      job.Add(LineKind::kStream, forward, us, "gemm");
      if (stage < 2) transfer(forward + us, forward + us + 100, "Send", stage + 1);
      if (stage < 2) transfer(forward + us + 100, backward, "Recv", stage + 1);
      job.Add(LineKind::kStream, backward, us, "gemm");
      if (stage > 0) transfer(backward + us, backward + us + 100, "Send", stage - 1);
      AddKernelCall(job, backward + us + 100, now + step_us, "AllReduce", 1,
                    {Int(stat::kCollectiveSequence, step)});
    }
  }
  return job.View({"stragglers"});
}

TEST(SlowJob, InAPipelineARankIsComparedOnlyWithItsStage) {
  EXPECT_THAT(RunPipeline([](int, int) { return 3000; }).findings, testing::IsEmpty());
  // With one batch at a time, moving work between stages gives nothing.
  EXPECT_THAT(RunPipeline([](int stage, int) { return stage == 2 ? 6000 : 3000; }).findings,
              testing::IsEmpty());
  const Report report = RunPipeline([](int stage, int replica) {
    return stage == 2 || (stage == 0 && replica == 1) ? 6000 : 3000;
  });
  ASSERT_THAT(Verdicts(report), testing::ElementsAre("straggler 5"));
  EXPECT_THAT(report.findings[0].evidence[0], testing::HasSubstr("the rest of stage 0"));
  EXPECT_NEAR(report.findings[0].speedup.value_or(0), 31'100.0 / 25'100, 0.01);
}

TEST(Chances, BoundsHowOftenNoiseDoesAsWell) {
  EXPECT_NEAR(Chances().Of(std::vector<Placing>(5, {1, 4})) * 1024, 1, 0.01);
  EXPECT_EQ(Chances().Of(std::vector<Placing>(5, {4, 4})), 1);
  std::mt19937 random(1);
  for (const int among : {2, 5, 16}) {
    int unlikely = 0;
    for (int trial = 0; trial < 1000; ++trial) {
      std::vector<Placing> placings(12);
      for (Placing& placing : placings) placing = {1 + static_cast<int>(random() % among), among};
      unlikely += Chances().Of(placings) < 0.02 ? 1 : 0;
    }
    EXPECT_LE(unlikely, 20) << among;
  }
}

}  // namespace
}  // namespace planetrace::report
