// A step is one iteration, and a share is a share of training time.
#include <random>

#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using enum LineKind;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr char kFetch[] = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__";

void AddCutStep(MadeJob& job, int64_t number, int64_t start_us, int64_t us, const char* why) {
  job.Add(kSteps, start_us, us, "step",
          {Int(stat::kIsRoot, 1), Int(stat::kStepNumber, number), Text(stat::kCut, why)});
}

TEST(TrainingTime, LeavesOutStartUpAndShutdown) {
  MadeJob job;
  job.AddRank(0);
  job.Add(kStream, 0, 40'000, "MemcpyHToD");
  job.Add(kTorch, 50'000, 30'000, kFetch);
  for (int i = 0; i < 10; ++i) {
    const int64_t now = 100'000 + 1000 * i;
    job.AddStep(i, now, 1000, kSteps);
    job.Add(kTorch, now, 600, kFetch);
    job.Add(kStream, now + 100, 900, "gemm");
  }
  AddCutStep(job, 10, 110'000, 900'000, "exit");
  job.Add(kStream, 500'000, 200'000, "ncclDevKernel_AllReduce");
  const Report report = job.View({"summary"});
  EXPECT_THAT(Summaries(report), ElementsAre("Getting the next batch takes 60% of the step time"));
  EXPECT_THAT(Rows(report.tables[2], {"part", "time"}),
              ElementsAre("compute|9000", "communication|0", "copy|0", "idle|1000"));
  EXPECT_THAT(report.notes, Contains(HasSubstr("training time, which is 10 ms of the 1.01 s")));
  EXPECT_EQ(report.steps, 10);
}

TEST(TrainingTime, TakesInAStepThatIsStillRunning) {
  MadeJob job;
  job.AddRank(0);
  for (int i = 0; i < 3; ++i) {
    job.AddStep(i, 1000 * i, 1000, kSteps);
    job.Add(kStream, 1000 * i, 1000, "gemm");
  }
  AddCutStep(job, 3, 3000, 7000, "stop");
  EXPECT_THAT(Summaries(job.View({"summary"})), ElementsAre("GPUs are idle for 70% of the time"));
}

TEST(TrainingTime, LastsUntilTheWorkOfTheLastStepEnds) {
  MadeJob job;
  job.AddRank(0);
  job.AddStep(0, 0, 100);
  job.Add(kCudaApi, 10, 5, "cudaLaunchKernel", {Int(stat::kCorrelationId, 1)});
  job.Add(kCudaApi, 200, 5, "cudaMemcpyAsync", {Int(stat::kCorrelationId, 2)});
  job.Add(kStream, 150, 850, "gemm", {Int(stat::kCorrelationId, 1)});
  job.Add(kStream, 1000, 5000, "MemcpyDToH", {Int(stat::kCorrelationId, 2)});
  EXPECT_THAT(Rows(job.View({"summary"}).tables[2], {"time"}), ElementsAre("850", "0", "0", "150"));
}

TEST(TrainingTime, AFirstStepThatCompilesIsStartUp) {
  for (const int first_number : {0, 500}) {
    MadeJob job;
    job.AddRank(0);
    job.AddStep(first_number, 0, 90'000);
    for (int i = 1; i <= 10; ++i) {
      job.AddStep(first_number + i, 89'000 + 1000 * i, 1000);
      job.Add(kStream, 89'000 + 1000 * i, 1000, "gemm");
    }
    EXPECT_EQ(job.View({"summary"}).findings.size(), first_number == 0 ? 0 : 2);
  }
}

TEST(TrainingTime, AThreadThatPrefetchesKeepsNobodyWaiting) {
  MadeJob job;
  job.AddRank(0);
  for (int i = 0; i < 10; ++i) {
    job.AddStep(i, 1000 * i, 1000);
    job.Add(kTorch, 1000 * i, 900, kFetch, {}, /*line=*/2);
  }
  EXPECT_THAT(job.View({"summary"}).findings, IsEmpty());
}

// Against a count of every microsecond, with pauses between the profiler's windows.
TEST(TrainingTime, SplitsAnyGpuWorkAsACountOfInstantsDoes) {
  constexpr int kUs = 2000;
  constexpr const char* kNames[] = {"gemm", "ncclDevKernel_AllReduce", "MemcpyHToD"};
  for (unsigned seed = 0; seed < 25; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    MadeJob job;
    job.AddRank(0);
    std::vector<int> part_at(2 * kUs, 3);
    for (int i = 0; i < 30; ++i) {
      const int start_us = below(kUs);
      const int us = 1 + below(150);
      job.Add(kStream, start_us, us, kNames[i % 3], {}, i);
      for (int at = start_us; at < start_us + us; ++at) part_at[at] = std::min(part_at[at], i % 3);
    }
    std::vector<int> expected(4);
    for (int now = below(300), number = 100; now < kUs - 500; ++number) {
      const int us = 1 + below(200);
      job.Add(kSteps, now, us, absl::StrCat("ProfilerStep#", number),
              {Int(stat::kIsRoot, 1), Int(stat::kStepNumber, number)});
      for (int at = now; at < now + us; ++at) ++expected[part_at[at]];
      now += us;
      if (below(4) > 0) continue;
      now += below(300);
      number += 2;
    }
    std::vector<std::string> times;
    times.reserve(expected.size());
    for (const int us : expected) times.push_back(absl::StrCat(us));
    EXPECT_EQ(Rows(job.View({"summary"}).tables[2], {"time"}), times) << seed;
  }
}

TEST(TrainingTime, TheRankThatSavesAtTheEndIsNoStraggler) {
  MadeJob job;
  for (int rank = 0; rank < 3; ++rank) {
    job.AddRank(rank);
    for (int i = 0; i < 10; ++i) {
      job.AddStep(i, 1000 * i, 1000, kSteps);
      job.Add(kTorch, 1000 * i + 800, 200, "gloo:all_reduce");
    }
    AddCutStep(job, 10, 10'000, 500'000, "exit");
    const int64_t arrival_us = rank == 0 ? 400'000 : 10'100;
    job.Add(kTorch, arrival_us, 400'100 - arrival_us, "gloo:barrier");
  }
  EXPECT_THAT(job.View({"summary"}).findings, IsEmpty());
}

// As in a session that has a step for each optimizer's call.
TEST(FoundSteps, ThatAreOneIterationAreJoined) {
  for (const bool is_gan : {false, true}) {
    MadeJob job;
    job.AddRank(0);
    const std::vector<NamedStat> link = {Int(stat::kSequenceNumber, 1),
                                         Int(stat::kForwardThread, 1)};
    job.AddStep(0, 0, 100, kSteps);
    for (int i = 0; i < 10; ++i) {
      const int64_t now = 100 + 1000 * i;
      job.AddStep(2 * i + 1, now, 900, kSteps);
      job.Add(kTorch, now + 500, 10, "MmBackward0", link);
      job.AddStep(2 * i + 2, now + 900, 100, kSteps);
      if (!is_gan) continue;
      job.Add(kTorch, now + 1, 10, kFetch);
      job.Add(kTorch, now + 950, 10, "MmBackward0", link);
    }
    EXPECT_THAT(Rows(job.View({"steps"}), {"count", "p50", "max"}), ElementsAre("10|1000|1000"));
    EXPECT_THAT(job.View({"summary"}).findings, IsEmpty());
  }
}

TEST(FoundSteps, ThatReplayAGraphAreNotJoined) {
  MadeJob job;
  job.AddRank(0);
  for (int i = 0; i < 12; ++i) job.AddStep(i, 100 * i, 100, kSteps);
  for (const int i : {0, 2})
    job.Add(kTorch, 100 * i + 5, 9, "Back", {Int(stat::kForwardThread, 1)});
  EXPECT_THAT(Rows(job.View({"steps"}), {"count", "max"}), ElementsAre("12|100"));
}

}  // namespace
}  // namespace planetrace::report
