#include <random>

#include "tests/client/diagnose/losses.h"

namespace planetrace::report {
namespace {

using enum LineKind;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr char kMakingBatch[] = "/torch/utils/data/_utils/fetch.py:4:5 fetch;data.py:3:4 decode";

// It takes ten steps of 10 ms.
void AddLoadingRank(MadeJob& job, int rank, int64_t waits_us) {
  job.AddRank(rank).set_role(kRankRole);
  for (int i = 0; i < 10; ++i) {
    job.AddStep(100 + i, 10'000 * i, 10'000, kSteps);
    job.Add(kPhases, 10'000 * i, waits_us, "loading");
  }
}

TEST(DataLoading, IsAFindingOnlyIfMostRanksWait) {
  for (unsigned seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    MadeJob job;
    const int ranks = 1 + static_cast<int>(random() % 8);
    int waiting = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const bool waits = random() % 2 == 0;
      waiting += waits ? 1 : 0;
      AddLoadingRank(job, rank, waits ? 2000 + random() % 7000 : 1 + random() % 1000);
    }
    const std::vector<Finding> findings = LossesOf(job);
    ASSERT_EQ(findings.size(), 2 * waiting > ranks ? 1 : 0) << seed;
    if (findings.empty()) continue;
    EXPECT_EQ(findings[0].cause, RootCause::kLoader);
    EXPECT_EQ(findings[0].culprits.size(), waiting);
    EXPECT_THAT(findings[0].ranks, IsEmpty());
  }
}

TEST(DataLoading, LeavesOutWhatTheTracersCost) {
  MadeJob job;
  AddLoadingRank(job, 0, 5000);
  const std::unique_ptr<Profile> profile = *job.TryScan();
  profile->processes[0].own_cost.loading_ps = 20'000'000'000;
  EXPECT_DOUBLE_EQ(FindingsOnTime(*profile, profile->jobs[0]).at(0).cost, 0.3);
  profile->processes[0].own_cost.loading_ps = 45'000'000'000;
  EXPECT_THAT(FindingsOnTime(*profile, profile->jobs[0]), IsEmpty());
}

TEST(DataLoading, WithoutWorkersAdvisesSome) {
  MadeJob job;
  AddLoadingRank(job, 0, 5000);
  for (int i = 0; i < 10; ++i) job.AddSamples(10'000 * i, 5000, kMakingBatch);
  const Finding finding = LossesOf(job).at(0);
  EXPECT_EQ(finding.summary,
            "Getting the next batch takes 50% of the step time, in data.py:3 decode");
  EXPECT_THAT(finding.advice, HasSubstr("Give the DataLoader workers"));
}

TEST(DataLoading, AdvisesByWhatTheWorkersDo) {
  const auto advice = [](int64_t busy_us, const Sample& state) {
    MadeJob job;
    AddLoadingRank(job, 0, 5000);
    job.AddRank(0).set_role(kWorkerRole);
    job.AddSamples(0, busy_us, kMakingBatch, state);
    job.AddSamples(busy_us, 100'000 - busy_us, "queues.py:1:2 get", Blocked("poll"));
    return LossesOf(job).at(0).advice;
  };
  EXPECT_THAT(advice(95'000, {}), HasSubstr("if cores are free, or make data.py:3 decode cheaper"));
  EXPECT_THAT(advice(95'000, Blocked("read")), HasSubstr("faster storage"));
  EXPECT_THAT(advice(95'000, {ThreadActivity::kWaitingForCore}), HasSubstr("more cores"));
  EXPECT_THAT(advice(20'000, {}), HasSubstr("time to spare"));
}

TEST(DataLoading, BlamesTheCoresIfHandingBatchesOverWaitsForOne) {
  MadeJob job;
  AddLoadingRank(job, 0, 5000);
  for (int i = 0; i < 10; ++i) {
    job.AddSamples(10'000 * i, 5000, "/torch/utils/data/dataloader.py:1:2 __next__",
                   {ThreadActivity::kWaitingForCore});
  }
  const Finding finding = LossesOf(job).at(0);
  EXPECT_EQ(finding.cause, RootCause::kCpuContention);
  EXPECT_THAT(finding.advice, HasSubstr("what else runs on the job's cores"));
}

}  // namespace
}  // namespace planetrace::report
