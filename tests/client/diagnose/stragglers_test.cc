#include <functional>
#include <random>

#include "client/report/formats.h"
#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using enum LineKind;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

enum class Meet { kNccl, kGloo, kUnnamed, kNever };

// Each step loads, computes and meets the other ranks. Each rank has a host of its own.
struct Simulation {
  Meet meet = Meet::kGloo;
  int ranks = 4;
  int steps = 20;
  std::function<int64_t(int rank, int step)> delay_us = [](int, int) { return 0; };
  int64_t clock_bound_ns = 10'000;
  int64_t skew_of_rank_1_us = 0;
  unsigned seed = 1;

  void AddTo(MadeJob& job) const {
    std::mt19937 random(seed);
    std::vector<std::vector<int64_t>> load_us(steps, std::vector<int64_t>(ranks));
    for (int step = 0; step < steps; ++step) {
      for (int rank = 0; rank < ranks; ++rank) {
        load_us[step][rank] = 2000 + static_cast<int64_t>(random() % 2000) + delay_us(rank, step);
      }
    }
    for (int rank = 0; rank < ranks; ++rank) {
      job.AddHost(absl::StrCat("node-", rank), clock_bound_ns);
      job.AddRank(rank);
      int64_t now = rank == 1 ? skew_of_rank_1_us : 0;
      for (int step = 0; step < steps; ++step) {
        const int64_t slowest = *std::max_element(load_us[step].begin(), load_us[step].end());
        const int64_t wait = meet == Meet::kNever ? 0 : slowest - load_us[step][rank] + 500;
        now += AddStep(job, step, now, load_us[step][rank], wait);
      }
    }
  }

  int64_t AddStep(MadeJob& job, int step, int64_t now, int64_t load, int64_t wait) const {
    constexpr int64_t kComputeUs = 20'000;
    const int64_t arrival = now + load + kComputeUs;
    job.AddStep(step, now, load + kComputeUs + wait);
    job.Add(kPython, now, load, "/job/data.py:7 load_batch");
    job.Add(kPython, now + 100, load - 100, "<built-in> read");
    job.Add(kPython, now + load, kComputeUs + wait, "/job/train.py:9 backward");
    if (meet == Meet::kGloo) job.Add(kTorch, arrival, wait, "gloo:all_reduce", {}, 2 + step % 2);
    if (meet == Meet::kUnnamed) job.Add(kScopes, arrival, wait, "exchange");
    if (meet == Meet::kNccl) {
      job.Add(kStream, arrival, wait, "ncclDevKernel_Generic",
              {Int(stat::kCommunicator, 5), Text(stat::kCollective, "AllReduce"),
               Int(stat::kCollectiveSequence, step)});
    }
    return load + kComputeUs + wait;
  }

  Report Run() const {
    MadeJob job;
    AddTo(job);
    return job.View({"stragglers"});
  }
};

int64_t SlowRank2(int rank, int /*step*/) { return rank == 2 ? 6000 : 0; }

class EveryWayToMeet : public testing::TestWithParam<Meet> {};
INSTANTIATE_TEST_SUITE_P(Stragglers, EveryWayToMeet,
                         testing::Values(Meet::kNccl, Meet::kGloo, Meet::kUnnamed, Meet::kNever));

// The delay is shorter than the compute after it, so it is long over when the others start to wait.
TEST_P(EveryWayToMeet, NamesTheRankAndTheFunction) {
  const Report report = Simulation{.meet = GetParam(), .delay_us = SlowRank2}.Run();
  ASSERT_THAT(Blamed(report), ElementsAre(2));
  const Cause& cause = report.findings[0].causes.at(0);
  EXPECT_EQ(cause.name, "/job/data.py:7 load_batch");
  EXPECT_EQ(cause.stack.back(), "<built-in> read");
  EXPECT_NEAR(cause.own_ns - cause.peers_ns, 20 * 6e6, 10e6);
  EXPECT_THAT(Rows(report, {"process", "verdict"}),
              testing::UnorderedElementsAre("rank 2|straggler", "rank 0|held up", "rank 1|held up",
                                            "rank 3|held up"));
}

TEST_P(EveryWayToMeet, NoiseBlamesNobody) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    const int ranks = 2 + static_cast<int>(seed % 4);
    const Report report = Simulation{.meet = GetParam(), .ranks = ranks, .seed = seed}.Run();
    EXPECT_THAT(Blamed(report), IsEmpty()) << seed;
    EXPECT_THAT(report.verdict.without_findings, HasSubstr("No process")) << seed;
  }
}

TEST(Stragglers, OneLongStallIsNamedAmongManyHealthySteps) {
  const auto stall = [](int rank, int step) { return rank == 3 && step == 15 ? 1'500'000 : 0; };
  const Report report = Simulation{.steps = 1000, .delay_us = stall}.Run();
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].rank, 3);
  EXPECT_THAT(report.findings[0].summary, testing::HasSubstr("load_batch"));
}

TEST(Stragglers, ABarrierAfterTrainingDoesNotCountThoughOneRankEntersItEarly) {
  MadeJob job;
  for (int rank = 0; rank < 2; ++rank) {
    job.AddRank(rank);
    const auto meet = [&](int number, int64_t start_us, int64_t end_us) {
      job.Add(kScopes, start_us, end_us - start_us, "exchange",
              {Int(stat::kCommunicator, 5), Int(stat::kCollectiveSequence, number)});
    };
    for (int step = 0; step < 20; ++step) {
      job.AddStep(step, step * 10'000, rank == 0 ? 10'000 : 9900);
      meet(step, step * 10'000 + 9000, step * 10'000 + 9500);
    }
    meet(20, rank == 0 ? 1'200'000 : 199'950, 1'200'100);
  }
  EXPECT_THAT(job.View({"stragglers"}).findings, IsEmpty());
}

TEST(Stragglers, FindsOneOfTwoSeveralAtOnceAndASingleStall) {
  const auto run = [](int ranks, std::function<int64_t(int, int)> delay_us) {
    return Verdicts(Simulation{.ranks = ranks, .delay_us = std::move(delay_us)}.Run());
  };
  EXPECT_THAT(run(2, [](int rank, int) { return rank == 0 ? 6000 : 0; }),
              ElementsAre("straggler 0"));
  EXPECT_THAT(run(8, [](int rank, int) { return rank >= 6 ? 6000 : 0; }),
              ElementsAre("straggler 6,7"));
  EXPECT_THAT(run(4, [](int rank, int step) { return rank == 3 && step == 9 ? 300'000 : 0; }),
              ElementsAre("slow_steps 3"));
  EXPECT_THAT(run(4, [](int rank, int step) { return rank == step % 4 ? 9000 : 0; }),
              ElementsAre("uneven_work "));
}

TEST(Stragglers, AClockThatIsOffWithinItsBoundNeitherMakesNorHidesOne) {
  Simulation simulation{
      .meet = Meet::kNccl, .clock_bound_ns = 5'000'000, .skew_of_rank_1_us = 7000};
  const Report healthy = simulation.Run();
  EXPECT_THAT(Blamed(healthy), IsEmpty());
  EXPECT_THAT(Rows(healthy, {"late"}), testing::Each("0"));
  simulation.delay_us = SlowRank2;
  EXPECT_THAT(Blamed(simulation.Run()), ElementsAre(2));
}

TEST(Stragglers, AnUnmeasuredClockThatIsOffBlamesNobody) {
  Simulation simulation{.clock_bound_ns = kUnknownBound, .skew_of_rank_1_us = 9000};
  const Report report = simulation.Run();
  EXPECT_THAT(Blamed(report), IsEmpty());
  EXPECT_THAT(report.notes, Contains(HasSubstr("no clock bound is known")));
  simulation.delay_us = SlowRank2;
  EXPECT_THAT(Blamed(simulation.Run()), ElementsAre(2));
}

TEST(Stragglers, MatchingByTimeSurvivesLostCollectives) {
  for (const char* name : {"gloo:all_reduce", "gloo:broadcast"}) {
    MadeJob job;
    for (int rank = 0; rank < 3; ++rank) {
      job.AddRank(rank);
      for (int i = rank == 1 ? 0 : 1; i < 20; ++i) {
        const int64_t late = rank == 1 ? 5000 : 0;
        if (rank != 0 || i != 10) job.Add(kTorch, 10'000 * i + late, 6000 - late, name);
      }
    }
    EXPECT_EQ(Rows(job.View({"stragglers"}), {"process", "compared", "last", "p99"})[0],
              "rank 1|18|18|5000")
        << name;
  }
}

TEST(Stragglers, ARankThatABroadcastKeptBackIsNotToBlame) {
  MadeJob job;
  for (int rank = 0; rank < 4; ++rank) {
    job.AddRank(rank);
    const int64_t arrives = rank == 2 ? 5000 : 0;
    const int64_t leaves = rank % 2 == 0 ? 5100 : 100;
    for (int i = 0; i < 20; ++i) {
      job.Add(kTorch, 10'000 * i + arrives, leaves - arrives, "gloo:broadcast");
      job.Add(kTorch, 10'000 * i + leaves + 3000, 6000 - leaves, "gloo:all_reduce");
    }
  }
  EXPECT_THAT(Blamed(job.View({"stragglers"})), ElementsAre(2));
}

TEST(Stragglers, BlamesASlowGpuOnItsKernel) {
  MadeJob job;
  for (int rank = 0; rank < 3; ++rank) {
    job.AddRank(rank);
    const int64_t us = rank == 0 ? 130 : 100;
    for (int i = 0; i < 20; ++i) {
      job.Add(kStream, 150 * i, us, "gemm");
      job.Add(kStream, 150 * i + us, 145 - us, "ncclDevKernel_AllReduce_Sum");
    }
  }
  EXPECT_EQ(job.View({"stragglers"}).findings.at(0).summary,
            "Rank 0 on node holds up the others, in gemm");
}

void AddNccl(MadeJob& job, int64_t start_us, int64_t end_us, int communicator, int sequence,
             const char* name = "AllReduce") {
  job.Add(kStream, start_us, end_us - start_us, "ncclDevKernel_Generic",
          {Int(stat::kCommunicator, communicator), Text(stat::kCollective, name),
           Int(stat::kCollectiveSequence, sequence)});
}

TEST(Stragglers, TheTensorParallelPeersOfASlowGpuAreVictims) {
  MadeJob job;
  for (int rank = 0; rank < 16; ++rank) {
    job.AddRank(rank);
    const int64_t own_us = rank == 6 ? 1500 : 1000;
    const int64_t group_us = rank / 4 == 1 ? 1500 : 1000;
    for (int i = 0; i < 20; ++i) {
      const int64_t now = 1600 * i;
      job.Add(kStream, now, own_us, "gemm");
      AddNccl(job, now + own_us, now + group_us + 20, 10 + rank / 4, i);
      AddNccl(job, now + group_us + 25, now + 1590, 20 + rank % 4, i);
    }
  }
  EXPECT_THAT(Blamed(job.View({"stragglers"})), ElementsAre(6));
}

TEST(Stragglers, InAPipelineTheSlowStageIsNamedAndNotTheLastToFinish) {
  for (const int slow : {-1, 2}) {
    MadeJob job;
    for (int rank = 0; rank < 4; ++rank) {
      job.AddRank(rank);
      const int64_t work_us = rank == slow ? 5000 : 3000;
      const int64_t done_us = 9900 - 1000 * rank;
      for (int i = 0; i < 20; ++i) {
        const int64_t now = 10'000 * i;
        job.AddStep(i, now, 10'000);
        AddNccl(job, now, now + done_us - work_us, 1, i, "Recv");
        job.Add(kStream, now + done_us - work_us, work_us, "gemm");
        AddNccl(job, now + done_us, now + 10'000, 2, i);
      }
    }
    EXPECT_EQ(Blamed(job.View({"stragglers"})), slow < 0 ? std::vector<int>() : std::vector{slow});
  }
}

TEST(Stragglers, OnlyTheJobsOwnFirstStepIsStartUp) {
  const auto stall_in = [](int stalled) {
    return [stalled](int rank, int step) { return rank == 3 && step == stalled ? 900'000 : 0; };
  };
  EXPECT_THAT(Simulation{.delay_us = stall_in(0)}.Run().verdict.without_findings,
              HasSubstr("after the first step"));
  MadeJob job;
  Simulation{.delay_us = stall_in(1)}.AddTo(job);
  EXPECT_THAT(Blamed(job.View({"stragglers"}, {.from = absl::Milliseconds(10)})), ElementsAre(3));
}

TEST(Stragglers, NamesTheRankThatNeverArrives) {
  for (const bool hung_before : {false, true}) {
    MadeJob job;
    const std::vector<NamedStat> cut = {Text(stat::kCut, "end")};
    for (int rank = 0; rank < 3; ++rank) {
      job.AddRank(rank);
      job.Add(kPython, 0, 2'000'000, rank == 1 ? "io.py:3 save" : "t.py:5 backward", cut);
      if (rank != 1 && !hung_before) job.Add(kTorch, 1000, 1'999'000, "gloo:all_reduce", cut, 2);
    }
    EXPECT_EQ(job.View({"stragglers"}).findings.at(0).summary,
              "Rank 1 on node is elsewhere while the others wait, in io.py:3 save");
    EXPECT_THAT(job.View({"stragglers"}).findings.at(0).evidence[0],
                HasSubstr(hung_before ? "2 s in t.py:5 backward" : "2 s in gloo:all_reduce"));
  }
}

TEST(HeatMap, LinesUpFoundStepsByTime) {
  MadeJob job;
  for (int rank = 0; rank < 2; ++rank) {
    job.AddRank(rank);
    for (int i = rank; i < 4; ++i) job.AddStep(i - rank, 100 * i, 90 + i, kSteps);
  }
  const HeatMap map = job.View({.format = Format::kHtml}).heat_map;
  EXPECT_THAT(map.strips.at(1).step_ns, ElementsAre(testing::IsNan(), 91e3, 92e3, 93e3));
}

TEST(Page, StaysUnder5MBAt256RanksWithLongNames) {
  MadeJob job;
  for (int rank = 0; rank < 256; ++rank) {
    job.AddRank(rank);
    for (int i = 0; i < 220; ++i) job.AddStep(i, 1'000'003 * int64_t{i}, 1'000'001);
    for (int i = 0; i < 10; ++i) {
      const std::string name = absl::StrCat(rank, ".", i, std::string(900, '<'));
      for (const LineKind kind : {kStream, kPython, kScopes}) job.Add(kind, 10 * i, 5, name);
    }
  }
  const std::filesystem::path path = job.scratch() / "report.html";
  const std::unique_ptr<OutputFile> output = *OutputFile::Create(path);
  WriteHtml(job.View({.format = Format::kHtml}), *output);
  ASSERT_TRUE(output->Commit().ok());
  EXPECT_LT(std::filesystem::file_size(path), 5'000'000);
  EXPECT_THAT(*ReadFile(path, 5'000'000), HasSubstr(R"({"process":"rank 255","step":[)"));
}

}  // namespace
}  // namespace planetrace::report
