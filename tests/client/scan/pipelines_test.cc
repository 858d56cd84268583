#include <random>

#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using enum LineKind;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr char kSendRecv[] = "ncclDevKernel_SendRecv";

// Four layers, each of which computes and then exchanges tokens. The ranks' loads vary by chance.
Report MixtureOfExperts(int ranks, int slow_rank, const std::vector<NamedStat>& stats,
                        unsigned seed = 1) {
  constexpr int kLayers = 4;
  constexpr int64_t kLayerUs = 2000;
  std::mt19937 random(seed);
  MadeJob job;
  for (int rank = 0; rank < ranks; ++rank) {
    job.AddRank(rank);
    for (int i = 0; i < 20 * kLayers; ++i) {
      const int64_t us = (rank == slow_rank ? 1400 : 800) + static_cast<int64_t>(random() % 300);
      if (i % kLayers == 0) job.AddStep(i / kLayers, kLayerUs * i, kLayers * kLayerUs);
      job.Add(kStream, kLayerUs * i, us, "gemm");
      job.Add(kStream, kLayerUs * i + us, kLayerUs - us - rank, kSendRecv, stats);
    }
  }
  return job.View({"stragglers"});
}

TEST(Pipelines, AMixtureOfExpertsIsNone) {
  const std::vector<std::vector<NamedStat>> labels = {
      {},
      {Int(stat::kCommunicator, 5), Text(stat::kCollective, "Send")},
      {Text("level 0", "c10d::alltoall_base_"), Text("level 1", "nccl:all_to_all")}};
  for (const std::vector<NamedStat>& stats : labels) {
    for (const int ranks : {2, 8}) {
      const Report report = MixtureOfExperts(ranks, /*slow_rank=*/1, stats);
      EXPECT_FALSE(report.jobs.at(0).is_pipeline);
      EXPECT_THAT(Summaries(report), ElementsAre("Rank 1 on node holds up the others, in gemm"));
    }
  }
}

TEST(Pipelines, ExpertsWithUnevenLoadsBlameNobody) {
  for (unsigned seed = 0; seed < 8; ++seed) {
    const Report report = MixtureOfExperts(2 + static_cast<int>(seed), kNoRank, {}, seed);
    EXPECT_THAT(report.findings, IsEmpty()) << seed;
    EXPECT_THAT(report.verdict.without_findings, HasSubstr("at 76 collectives")) << seed;
  }
}

// Both make the same two transfers in each step, under one name, and finish each together.
TEST(Pipelines, TwoStagesAreOneByHowTheyFillAndDrain) {
  MadeJob job;
  for (int rank = 0; rank < 2; ++rank) {
    job.AddRank(rank);
    for (int i = 0; i < 20; ++i) {
      const int64_t now = 7000 * i;
      job.AddStep(i, now, 7000);
      job.Add(kStream, now + (rank == 0 ? 1000 : 0), rank == 0 ? 100 : 1100, kSendRecv);
      job.Add(kStream, now + (rank == 0 ? 1100 : 4100), rank == 0 ? 3100 : 100, kSendRecv);
      job.Add(kStream, now + (rank == 0 ? 6200 : 4200), rank == 0 ? 100 : 2100, "ncclAllReduce");
    }
  }
  const Report report = job.View({"stragglers"});
  EXPECT_TRUE(report.jobs.at(0).is_pipeline);
  EXPECT_THAT(report.findings, IsEmpty());
}

}  // namespace
}  // namespace planetrace::report
