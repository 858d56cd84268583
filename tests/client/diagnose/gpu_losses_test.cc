#include <map>
#include <random>

#include "client/diagnose/losses/host_while_idle.h"
#include "client/report/idle_view.h"
#include "tests/client/diagnose/losses.h"

namespace planetrace::report {
namespace {

using enum LineKind;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

std::vector<std::string> IdleRows(MadeJob& job) {
  return Rows(HostWhileIdleTable(**job.TryScan()), {"host_work", "time", "place"});
}

// Ten steps of 10 ms, in each of which the GPU works for the first 4.
template <typename AddHostWork>
void AddIdlingRank(MadeJob& job, AddHostWork add_host_work) {
  job.AddRank(0);
  for (int i = 0; i < 10; ++i) {
    job.AddStep(100 + i, 10'000 * i, 10'000, kSteps);
    job.Add(kStream, 10'000 * i, 4000, "gemm");
    add_host_work(10'000 * i);
  }
}

TEST(GpuIdle, NamesTheFunctionThatSamplesFindWhileItIdles) {
  MadeJob job;
  AddIdlingRank(job, [&](int64_t now) {
    job.AddSamples(now, 4000, "t.py:1:2 main;t.py:5:6 forward");
    job.AddSamples(now + 4000, 5000, "t.py:1:3 main;t.py:8:9 log");
    job.AddSamples(now + 9000, 1000, "t.py:1:4 main");
    job.Add(kPauses, now + 9000, 1000, "garbage collection");
  });
  EXPECT_THAT(IdleRows(job),
              ElementsAre("runs its own code|50000|t.py:8 log", "collects garbage|10000|"));
  const Finding finding = LossesOf(job).at(0);
  EXPECT_EQ(finding.summary,
            "GPUs are idle for 60% of the time, mostly while the host runs its own code");
  EXPECT_EQ(finding.cause, RootCause::kCode);
  EXPECT_EQ(finding.causes.at(0).name, "t.py:8 log");
  EXPECT_THAT(finding.advice, HasSubstr("t.py:8 log"));
  EXPECT_DOUBLE_EQ(finding.speedup.value(), 2.5);
}

TEST(GpuIdle, FollowsTheLoadingThatCausesIt) {
  MadeJob job;
  AddIdlingRank(job, [&](int64_t now) { job.Add(kPhases, now + 5000, 5000, "loading"); });
  const std::vector<Finding> findings = job.View({"summary"}).findings;
  ASSERT_EQ(findings.size(), 2);
  EXPECT_EQ(findings[0].kind, "data_loading");
  EXPECT_EQ(findings[1].cause, RootCause::kLoader);
  EXPECT_THAT(IdleRows(job), ElementsAre("loads batches|50000|", "was not recorded|10000|"));
}

TEST(GpuIdle, GoesByTheThreadThatLaunchesAndNotByAWatchdog) {
  MadeJob job;
  AddIdlingRank(job, [&](int64_t now) {
    job.Add(kPython, now, 10'000, "t.py:1 backward");
    job.Add(kTorch, now + 10, 7990, "aten::mm", {}, /*line=*/2);
    job.Add(kCudaApi, now + 20, 10, "cudaLaunchKernel", {Int(stat::kCorrelationId, now + 1)}, 2);
    job.Add(kCudaApi, now + 5000, 4000, "cudaEventQuery", {Int(stat::kCorrelationId, now + 2)}, 3);
  });
  EXPECT_THAT(IdleRows(job), ElementsAre("launches kernels|40000|aten::mm",
                                         "runs its own code|20000|t.py:1 backward"));
}

TEST(GpuIdle, AGapBeforeWorkThatIsQueuedIsNotTheHosts) {
  MadeJob job;
  job.AddRank(0);
  job.Add(kCudaApi, 0, 10, "cudaLaunchKernel", {Int(stat::kCorrelationId, 1)});
  job.Add(kCudaApi, 10, 10, "cudaGraphLaunch", {Int(stat::kCorrelationId, 2)});
  job.Add(kCudaApi, 20, 375, "cudaDeviceSynchronize", {Int(stat::kCorrelationId, 3)});
  job.Add(kCudaApi, 395, 10, "cudaLaunchKernel", {Int(stat::kCorrelationId, 4)});
  job.Add(kStream, 0, 90, "first", {Int(stat::kCorrelationId, 1)});
  for (int i = 1; i < 4; ++i) job.Add(kStream, 100 * i, 90, "node", {Int(stat::kCorrelationId, 2)});
  job.Add(kStream, 405, 90, "last", {Int(stat::kCorrelationId, 4)});
  EXPECT_THAT(IdleRows(job),
              ElementsAre("is ahead of the GPU|30|", "launches kernels|10|cudaLaunchKernel",
                          "synchronizes|5|cudaDeviceSynchronize"));
}

TEST(GpuIdle, LeavesOutStartUpAndShutdown) {
  MadeJob job;
  job.AddRank(0);
  job.Add(kStream, 0, 10, "MemcpyHToD");
  job.Add(kCudaApi, 10, 50'000, "cudaMalloc");
  job.AddStep(0, 100'000, 90'000);
  job.Add(kPauses, 100'000, 90'000, "compilation");
  for (int i = 0; i < 6; ++i) {
    job.AddStep(1 + i, 190'000 + 1000 * i, 1000);
    job.Add(kStream, 190'000 + 1000 * i, 500, "gemm");
    job.Add(kTorch, 190'000 + 1000 * i + 100, 900, "aten::item");
  }
  job.Add(kPython, 200'000, 50'000, "t.py:1 save");
  EXPECT_THAT(IdleRows(job), ElementsAre("synchronizes|3000|aten::item"));
}

// Against a count of every microsecond.
TEST(GpuIdle, IsChargedToWhateverTheHostDoesAtEachInstant) {
  constexpr int kUs = 3000;
  struct Activity {
    LineKind line;
    const char* name;
    HostWork work;
  };
  constexpr Activity kActivities[] = {{kPhases, "loading", HostWork::kLoading},
                                      {kPauses, "garbage collection", HostWork::kCollectingGarbage},
                                      {kPauses, "compilation", HostWork::kCompiling},
                                      {kCudaApi, "cudaStreamSynchronize", HostWork::kSynchronizing},
                                      {kCudaApi, "cudaMalloc", HostWork::kAllocating},
                                      {kTorch, "aten::add", HostWork::kLaunching},
                                      {kPython, "t.py:1 f", HostWork::kOwnCode}};
  for (unsigned seed = 0; seed < 25; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    MadeJob job;
    job.AddRank(0);
    for (int i = 0; i < 4; ++i) job.AddStep(100 + i, i * kUs / 4, kUs / 4, kSteps);
    std::vector<bool> is_busy(2 * kUs);
    for (int i = 0; i < 20; ++i) {
      const int start_us = i == 0 ? 0 : below(kUs);
      const int us = 1 + below(150);
      job.Add(kStream, start_us, us, "gemm", {}, i);
      std::fill_n(is_busy.begin() + start_us, us, true);
    }
    std::vector<std::optional<HostWork>> work_at(2 * kUs);
    for (int now = below(50); now < kUs; now += below(40)) {
      const Activity& activity = kActivities[below(7)];
      const int us = 1 + below(200);
      job.Add(activity.line, now, us, activity.name);
      std::fill_n(work_at.begin() + std::exchange(now, now + us), us, activity.work);
    }
    const int from_us = seed % 2 == 0 ? 0 : below(kUs / 2);
    std::map<std::string, int64_t> expected;
    for (int at = from_us; at < kUs; ++at) {
      if (!is_busy[at]) ++expected[PhraseFor(work_at[at])];
    }
    std::map<std::string, int64_t> found;
    const std::unique_ptr<Profile> profile = *job.TryScan({.from = absl::Microseconds(from_us)});
    for (const IdlePart& part : SplitIdleTime(*profile, profile->processes)) {
      found[PhraseFor(part.work)] = std::llround(part.ns / 1000);
    }
    EXPECT_EQ(found, expected) << seed;
  }
}

TEST(GpuLosses, OfCommunicationAndCopiesHaveACauseAdviceAndABound) {
  MadeJob job;
  AddIdlingRank(job, [&](int64_t now) {
    job.Add(kStream, now + 4000, 4000, "ncclDevKernel_AllReduce");
    job.Add(kStream, now + 8000, 2000, "MemcpyHToD");
  });
  const std::vector<Finding> findings = LossesOf(job);
  ASSERT_EQ(findings.size(), 2);
  EXPECT_EQ(findings[0].cause, RootCause::kNetwork);
  EXPECT_DOUBLE_EQ(findings[0].speedup.value(), 1 / 0.6);
  EXPECT_THAT(findings[1].advice, StartsWith("Copy the next batch"));
  EXPECT_DOUBLE_EQ(findings[1].speedup.value(), 1.25);
  EXPECT_EQ(HostWhileIdleTable(**job.TryScan()).why_empty, "No GPU was ever idle.");
}

TEST(GpuIdle, WhileAServerWaitsForRequestsIsNoLoss) {
  for (const bool works : {false, true}) {
    MadeJob job;
    job.AddRank(kNoRank);
    job.AddSamples(0, 400'000, "s.py:1:2 main", Blocked("epoll_wait"));
    for (int i = 0; i < 4; ++i) {
      job.Add(kStream, 100'000 * i, 10'000, absl::StrCat("gemm", i));
      job.AddSamples(100'000 * i, 10'000, "s.py:5:6 infer", {}, 101);
      job.AddSamples(100'000 * i + 10'000, 90'000, "s.py:8:9 next",
                     works ? Sample() : Blocked("futex"), 101);
    }
    EXPECT_EQ(LossesOf(job, "gpu_idle").size(), works ? 1 : 0);
  }
}

TEST(GpuLosses, LeaveOutALastStepThatStandsStill) {
  for (const bool is_in_collective : {false, true}) {
    MadeJob job;
    AddIdlingRank(job, [&](int64_t now) { job.Add(kStream, now + 4000, 6000, "relu"); });
    job.Add(kSteps, 100'000, 900'000, "train",
            {Int(stat::kIsRoot, 1), Int(stat::kStepNumber, 110), Text(stat::kCut, "end")});
    if (is_in_collective) job.Add(kStream, 100'000, 900'000, "ncclDevKernel_AllReduce");
    EXPECT_THAT(LossesOf(job), testing::IsEmpty());
  }
}

TEST(KernelTimes, CountBetweenStepsButNotAfterTraining) {
  MadeJob job;
  job.AddRank(0);
  for (int i = 0; i < 10; ++i) {
    job.AddStep(100 + i, 10'000 * i, 5000, kSteps);
    job.Add(kStream, 10'000 * i, 1000, "gemm");
    job.Add(kStream, 10'000 * i + 6000, 1000, "gemm");
  }
  job.Add(kStream, 100'000, 500'000, "evaluate");
  EXPECT_THAT((*job.TryScan())->processes[0].kernel_times,
              ElementsAre(testing::Pair(testing::_, 19'000'000'000)));
}

}  // namespace
}  // namespace planetrace::report
