#include <cmath>
#include <functional>
#include <map>
#include <random>

#include "client/diagnose/losses/steady_growth.h"
#include "proto/scan/memory_use.h"
#include "tests/client/diagnose/losses.h"

namespace planetrace::report {
namespace {

using enum LineKind;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// Mebibytes, by the share of the recording that has passed.
using Curve = std::function<double(double)>;

double FlatMemory(double /*at*/) { return 300; }
double LeakingMemory(double at) { return 300 + 100 * at; }

void AddMemory(MadeJob& job, const Curve& curve, int tenths = 50,
               const std::string& counter = "resident memory (MiB)") {
  for (int i = 0; i <= tenths; ++i) {
    job.Add(kCounters, int64_t{100'000} * i, 0, counter,
            {{stat::kCounterValue, StatValue::Double(curve(1.0 * i / tenths))}}, /*line=*/0);
  }
}

// It takes 100 steps in 5 s.
void AddRankWithMemory(MadeJob& job, int rank, const Curve& curve) {
  job.AddRank(rank).set_role(kRankRole);
  for (int i = 0; i < 100; ++i) job.AddStep(100 + i, 50'000 * i, 50'000, kSteps);
  AddMemory(job, curve);
}

bool GrowsSteadily(const Curve& curve, int samples) {
  std::vector<MemorySeries::Point> points;
  points.reserve(samples);
  for (int i = 0; i < samples; ++i)
    points.push_back({i * 100'000'000'000, curve(1.0 * i / samples)});
  return TrendOf(points, {0, INT64_MAX}).value().is_steady;
}

TEST(SteadyGrowth, IsFoundUnderNoiseJumpsAndSawteeth) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    std::uniform_real_distribution<double> unit;
    const double jump = 1 + 7 * unit(random);
    const double teeth = 10 + 20 * unit(random);
    const auto leak = [&](double at) {
      const double kept = jump * std::floor(200 * at / jump);
      return 500 + kept + 15 * std::fmod(teeth * at, 1) + 5 * unit(random);
    };
    EXPECT_TRUE(GrowsSteadily(leak, 50 + static_cast<int>(random() % 70))) << seed;
  }
}

// The history has one a second.
TEST(SteadyGrowth, IsFoundInAFewSamplesOnlyIfTheyLieOnALine) {
  std::mt19937 random(1);
  std::uniform_real_distribution<double> unit;
  for (int samples = 6; samples < 15; ++samples) {
    EXPECT_TRUE(
        GrowsSteadily([&](double at) { return LeakingMemory(at) + unit(random); }, samples));
    for (int i = 0; i < 200; ++i) {
      EXPECT_FALSE(GrowsSteadily([&](double) { return LeakingMemory(unit(random)); }, samples));
    }
  }
}

TEST(SteadyGrowth, IsNotFoundInWhatOnlyLooksLikeIt) {
  for (unsigned seed = 0; seed < 1000; ++seed) {
    std::mt19937 random(seed);
    std::uniform_real_distribution<double> unit;
    const double size = 20 + 2000 * unit(random);
    const double point = 0.05 + 0.65 * unit(random);
    const double phase = unit(random);
    const std::map<std::string, Curve> curves = {
        {"warm-up", [&](double at) { return std::min(at / point, 1.0); }},
        {"cache", [&](double at) { return 1 - std::exp(-at / point); }},
        {"sawtooth", [&](double at) { return std::fmod(phase + at / point, 1); }},
        {"one allocation", [&](double at) { return at > phase ? 1.0 : 0.0; }},
        {"noise", [&](double) { return unit(random); }}};
    for (const auto& entry : curves) {
      const auto curve = [&](double at) {
        return 500 + size * entry.second(at) + unit(random) / 4;
      };
      EXPECT_FALSE(GrowsSteadily(curve, 30 + static_cast<int>(random() % 90)))
          << entry.first << " " << seed;
    }
  }
}

TEST(MemoryGrowth, NamesTheRankItsRateAndTheCodeThatOnlyItRuns) {
  for (const int samples : {2, 8}) {
    MadeJob job;
    for (int rank = 0; rank < 4; ++rank) {
      AddRankWithMemory(job, rank, rank == 1 ? LeakingMemory : FlatMemory);
      job.AddSamples(0, 4'000'000, "t.py:1:2 train");
      if (rank == 1) job.AddSamples(4'000'000, 1000 * samples, "t.py:1:3 train;t.py:9:9 keep");
    }
    const Finding finding = LossesOf(job).at(0);
    EXPECT_EQ(finding.summary,
              absl::StrCat("Rank 1 on node uses ever more host memory: 1.0 MiB a step",
                           samples == 8 ? ", perhaps in t.py:9 keep" : ""));
    EXPECT_THAT(finding.ranks, ElementsAre(1));
    EXPECT_THAT(finding.peers, ElementsAre(0, 2, 3));
    EXPECT_EQ(finding.cause, RootCause::kMemory);
    EXPECT_THAT(finding.evidence, Contains("At this rate it doubles in 20 seconds."));
    EXPECT_FALSE(finding.speedup);
    EXPECT_DOUBLE_EQ(finding.cost, 0.15);
  }
}

TEST(MemoryGrowth, BlamesNoRankIfAllGrow) {
  MadeJob job;
  for (int rank = 0; rank < 4; ++rank) {
    // Only one of them grows evenly enough to count.
    AddRankWithMemory(job, rank,
                      [&](double at) { return LeakingMemory(rank == 2 ? at : at * at); });
  }
  const Finding finding = LossesOf(job).at(0);
  EXPECT_THAT(finding.ranks, IsEmpty());
  EXPECT_EQ(finding.rank, kNoRank);
}

TEST(MemoryGrowth, OfAWorkerGoesByItsRanksSteps) {
  MadeJob job;
  for (int rank = 0; rank < 2; ++rank) {
    AddRankWithMemory(job, rank, FlatMemory);
    job.AddRank(rank).set_role(kWorkerRole);
    AddMemory(job, rank == 1 ? LeakingMemory : FlatMemory);
  }
  const Finding finding = LossesOf(job).at(0);
  EXPECT_THAT(finding.ranks, ElementsAre(1));
  EXPECT_THAT(finding.summary, HasSubstr("1.0 MiB a step"));
}

TEST(MemoryGrowth, WithoutStepsTakesHalfAMinute) {
  for (const int tenths : {100, 6000}) {
    MadeJob job;
    job.AddRank(0);
    AddMemory(job, LeakingMemory, tenths);
    EXPECT_LE((*job.TryScan())->processes[0].signs.memory.at(0).points.size(),
              MemoryUse::kMaxPoints);
    const std::vector<Finding> findings = LossesOf(job);
    ASSERT_EQ(findings.size(), tenths == 100 ? 0 : 1);
    if (findings.empty()) continue;
    EXPECT_EQ(findings[0].summary, "The use of host memory grows by 10.0 MiB a minute");
    EXPECT_LT(findings[0].cost, 0.14);
  }
}

TEST(MemoryGrowth, LeavesOutWhatPlanetracesBufferCanTake) {
  for (const int events : {0, 150'000}) {
    MadeJob job;
    AddRankWithMemory(job, 0, [](double at) { return 300 + 30 * at; });
    for (int i = 0; i < events; ++i) job.Add(kPython, 30 * i, 10, "t.py:1 f");
    EXPECT_EQ(LossesOf(job).size(), events == 0 ? 1 : 0);
  }
}

TEST(MemoryGrowth, OfAGpuShowsInTheHistory) {
  MadeJob job;
  AddRankWithMemory(job, 0, FlatMemory);
  AddMemory(job, LeakingMemory, 50, "GPU 3 memory used (MiB)");
  const Finding finding = LossesOf(job).at(0);
  EXPECT_EQ(finding.summary, "The use of GPU memory grows by 1.0 MiB a step");
  EXPECT_THAT(finding.evidence[0], HasSubstr("on GPU 3 of node grew steadily by 100.0 MiB in 5 s"));
}

// A capture has a card's counters in its host's stream, and its size in that of its process.
TEST(MemoryGrowth, OfAGpuSaysWhenItsCardIsFull) {
  SessionBuilder builder;
  v1::Host& host = builder.AddHost("node");
  const auto card_plane = [](int index, int card) {
    ChunkBuilder plane(absl::StrCat(kGpuPlanePrefix, index), index);
    plane.AddPlaneStat(Text(stat::kGpuUuid, absl::StrCat("GPU-", card)));
    return plane;
  };
  for (int rank = 0; rank < 2; ++rank) {
    builder.AddProcess(100 + rank, rank);
    ChunkBuilder own = card_plane(0, rank);
    own.AddPlaneStat({stat::kMemorySize, StatValue::Uint(uint64_t{4} << 30)});
    builder.AddChunk(own.Finish());
    builder.AddProcess(0).set_id(0);
    ChunkBuilder card = card_plane(4 + rank, rank);
    const uint32_t run = card.RunOf({0, kCounters, kCounterLine, SessionBuilder::kStartNs});
    for (int i = 0; i <= 60; ++i) {
      card.Add(run, i * 1'000'000'000'000, 0, "memory used (MiB)",
               {{stat::kCounterValue, StatValue::Double(1024 + rank * 1024.0 * i / 60)}});
    }
    builder.AddChunk(card.Finish());
    host.mutable_processes()->RemoveLast();
  }
  Session session = builder.Open();
  const std::unique_ptr<Profile> profile = *Scan(session, {});
  const Finding finding = FindingsOnTime(*profile, profile->jobs[0]).at(0);
  EXPECT_THAT(finding.ranks, ElementsAre(1));
  EXPECT_THAT(finding.evidence,
              ElementsAre(HasSubstr("GPU 5"), HasSubstr("fills the card's 4.0 GiB in 2 minutes"),
                          "That of 1 peer does not grow."));
}

TEST(MemoryGrowth, ThatBeginsLateIsFoundButNoToothOfASawtooth) {
  const auto count = [](const Curve& curve) {
    MadeJob job;
    job.AddRank(0);
    AddMemory(job, curve, 2000);
    return LossesOf(job).size();
  };
  for (const double from : {0.3, 0.5, 0.7}) {
    EXPECT_EQ(count([&](double at) { return LeakingMemory(std::max(0.0, at - from)); }), 1) << from;
  }
  EXPECT_EQ(count([](double at) { return LeakingMemory(std::fmod(at / 0.334, 1)); }), 0);
}

TEST(MemoryGrowth, IsFoundInShortTrainingAfterLongLoading) {
  MadeJob job;
  job.AddRank(0);
  for (int i = 0; i < 100; ++i) job.AddStep(100 + i, 580'000'000 + 200'000 * i, 200'000, kSteps);
  AddMemory(
      job, [](double at) { return 300 + std::max(0.0, 6000 * at - 5800); }, 6000);
  EXPECT_EQ(LossesOf(job).at(0).summary, "The use of host memory grows by 2.0 MiB a step");
}

TEST(MemoryGrowth, OfACardThatAnyOfSeveralJobsMayUseNamesNone) {
  MadeJob job;
  AddRankWithMemory(job, 0, FlatMemory);
  AddMemory(job, LeakingMemory, 600, "GPU 3 memory used (MiB)");
  const std::unique_ptr<Profile> profile = *job.TryScan();
  for (MemorySeries& series : profile->processes[0].signs.memory)
    series.is_own = series.gpu.empty();
  profile->jobs[0].name = profile->jobs[0].label = "job 1";
  profile->processes.emplace_back().job = 1;
  const Finding finding = FindingsOnTime(*profile, profile->jobs[0]).at(0);
  EXPECT_THAT(finding.summary, testing::EndsWith(" a minute on GPU 3 of node"));
  EXPECT_EQ(finding.host, "node");
  EXPECT_EQ(finding.job, "");
  EXPECT_THAT(finding.ranks, IsEmpty());
}

}  // namespace
}  // namespace planetrace::report
