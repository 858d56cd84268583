// Who is compared with whom, and what a report says of those that it cannot see.
#include <random>

#include "client/scan/ranks_text.h"
#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using enum LineKind;
using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

// Ranks that work and then all-reduce, each on a host of its own.
struct DataParallelJob {
  std::string name;
  int world_size = 4;
  int64_t work_us = 5000;
  int slow_rank = kNoRank;
  int64_t start_us = 0;
  std::vector<int> uncaptured;

  void AddTo(MadeJob& made) const {
    const int64_t step_us = work_us + (slow_rank == kNoRank ? 500 : 4500);
    for (int rank = 0; rank < world_size; ++rank) {
      if (std::count(uncaptured.begin(), uncaptured.end(), rank) > 0) continue;
      made.AddHost(absl::StrCat("node-", start_us, "-", work_us, "-", world_size, name, rank));
      v1::Process& process = made.AddRank(rank);
      process.set_world_size(world_size);
      process.set_job(name);
      if (!name.empty()) process.set_role(kRankRole);
      const int64_t own_us = work_us + (rank == slow_rank ? 4000 : 0);
      for (int i = 0; i < 20; ++i) {
        made.AddStep(100 + i, start_us + step_us * i, step_us);
        made.Add(kTorch, start_us + step_us * i + own_us, step_us - own_us, "gloo:all_reduce");
      }
    }
  }
};

TEST(Jobs, AreComparedEachAloneHoweverTheyCanBeToldApart) {
  const std::vector<std::pair<DataParallelJob, DataParallelJob>> pairs = {
      {{.name = "a"}, {.name = "b", .start_us = 1500}},
      {{}, {.world_size = 3, .start_us = 1500}},
      {{}, {.start_us = 9'000'000}},
      {{}, {.work_us = 3000}},
      {{.name = "same"}, {.name = "same", .start_us = 9'000'000}},
  };
  for (auto [first, second] : pairs) {
    for (const int slow_rank : {kNoRank, 2}) {
      MadeJob made;
      second.slow_rank = slow_rank;
      first.AddTo(made);
      second.AddTo(made);
      const Report report = made.View({"stragglers"});
      ASSERT_EQ(report.jobs.size(), 2);
      EXPECT_NE(report.jobs[0].name, report.jobs[1].name);
      EXPECT_EQ(report.tables[0].rows.size(), first.world_size + second.world_size);
      if (slow_rank == kNoRank) {
        EXPECT_THAT(Rows(report, {"compared", "waiting"}), Each("20|0"));
      } else {
        EXPECT_THAT(Summaries(report), ElementsAre(StartsWith("Rank 2 of job 2 on ")));
      }
    }
  }
}

// The second life is listed first, and rank 1 of the first lingers until after it has begun.
TEST(Jobs, ThatWereRestartedAreJudgedLifeByLife) {
  MadeJob made;
  const auto add = [&](int rank, const char* role, int64_t from_us, int64_t to_us) -> v1::Process& {
    v1::Process& process = made.AddRank(rank);
    process.set_job("train");
    process.set_role(role);
    process.set_world_size(2);
    made.AddSamples(from_us, to_us - from_us, "t.py:1:2 main");
    return process;
  };
  add(0, kRankRole, 5'000'000, 9'000'000);
  add(0, kWorkerRole, 6'000'000, 9'000'000);
  add(1, kRankRole, 6'000'000, 9'000'000);
  v1::Exit& exit = *add(0, kRankRole, 0, 1'000'000).mutable_exit();
  exit.set_exception("ValueError: bad label");
  exit.set_exception_time_ns(SessionBuilder::kStartNs + 1'000'000'000);
  add(0, kWorkerRole, 0, 1'000'000);
  add(1, kRankRole, 0, 5'500'000);
  for (int i = 0; i < 10; ++i) made.AddStep(i, 100'000 * i, 100'000);

  const Report report = made.View({.format = Format::kJson});
  EXPECT_THAT(Rows(report, {"role", "job"}),
              ElementsAre("rank|train", "worker|train", "rank|train", "rank|train #2",
                          "worker|train #2", "rank|train #2"));
  EXPECT_THAT(Summaries(report),
              ElementsAre("Rank 0 of life 1 on node raised ValueError: bad label"));
  EXPECT_THAT(report.notes, Contains(HasSubstr("restarted 1 time: life 2 began 5 s into")));
}

TEST(Jobs, ThatCannotBeToldApartAreNotCompared) {
  MadeJob made;
  DataParallelJob().AddTo(made);
  DataParallelJob{.start_us = 1500}.AddTo(made);
  const Report report = made.View({"summary"});
  EXPECT_THAT(report.findings, IsEmpty());
  EXPECT_THAT(report.verdict.without_findings, HasSubstr("ranks could not be compared"));
  EXPECT_THAT(report.verdict.not_checked, Contains(HasSubstr("nothing tells their jobs apart")));
}

TEST(Jobs, OnlyRanksAreCompared) {
  for (const std::string name : {"train", ""}) {
    MadeJob made;
    DataParallelJob{.name = name, .world_size = 2}.AddTo(made);
    for (const auto& [rank, role] : {std::pair{1, kWorkerRole}, {kNoRank, kLauncherRole}}) {
      v1::Process& process = made.AddRank(rank);
      process.set_pid(200 + rank);
      process.set_job(name);
      made.Add(kPython, 0, 100'000, "queues.py:9 get");
      if (name.empty()) continue;
      process.set_role(role);
      for (int i = 0; i < 30; ++i) made.AddStep(100 + i, 9000 * i, 9000);
    }
    EXPECT_THAT(Rows(made.View({"stragglers"}), {"process"}), ElementsAre("rank 0", "rank 1"));
    EXPECT_THAT(Rows(made.View({.format = Format::kJson}), {"role", "job"}),
                name.empty()
                    ? ElementsAre("rank|job 1", "rank|job 1", "worker|job 1", "other|job 2")
                    : ElementsAre("rank|train", "rank|train", "worker|train", "launcher|train"));
  }
}

TEST(UncapturedRanks, AreNamedInRangesAndNothingIsCalledFine) {
  MadeJob made;
  DataParallelJob{.world_size = 8, .slow_rank = 3, .uncaptured = {0, 3, 4, 5}}.AddTo(made);
  const Report report = made.View({"summary"});
  EXPECT_THAT(report.findings, IsEmpty());
  EXPECT_THAT(report.notes, Contains(HasSubstr("ranks 0, 3-5 of 8")));
  EXPECT_EQ(report.verdict.without_findings,
            "What was captured gives no finding, but the cause may be in ranks 0, 3-5 of 8, which "
            "nobody captured.");
}

TEST(UncapturedRanks, AreExactlyTheRestOfTheWorldWhateverIsSelected) {
  std::mt19937 random(1);
  for (int round = 0; round < 10; ++round) {
    DataParallelJob job{.name = round % 2 == 0 ? "a" : "", .world_size = 12};
    for (int rank = 1; rank < job.world_size; ++rank) {
      if (random() % 2 == 0) job.uncaptured.push_back(rank);
    }
    MadeJob made;
    job.AddTo(made);
    const Report report = made.View({"summary"}, {.ranks = {{0, round}}});
    std::vector<int> said;
    for (const auto& [first, last] : report.jobs.at(0).uncaptured_ranks) {
      for (int rank = first; rank <= last; ++rank) said.push_back(rank);
    }
    EXPECT_EQ(said, job.uncaptured);
  }
}

TEST(UncapturedRanks, OfAHugeWorldCostNothing) {
  MadeJob made;
  for (int rank = 0; rank < 40; rank += 2) made.AddRank(rank).set_world_size(INT32_MAX);
  EXPECT_EQ(UncapturedRanksText(made.View({"summary"}).jobs.at(0)),
            "ranks 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23 and 2147483615 more of 2147483647");
}

// Ranks 0 and 1 are one tensor-parallel group, and ranks 2 and 3 another.
TEST(UncapturedRanks, DoNotGetTheirPartnerBlamed) {
  for (const int64_t clock_bound_ns : {int64_t{0}, kUnknownBound}) {
    MadeJob made;
    for (int rank = 0; rank < 3; ++rank) {
      made.AddHost(absl::StrCat("node-", rank), clock_bound_ns);
      made.AddRank(rank).set_world_size(4);
      const int64_t leaves_us = rank == 2 ? 6000 : 1200;
      for (int64_t now = 0; now < 200'000; now += 10'000) {
        made.Add(kTorch, now + 1000, leaves_us - 1000, "gloo:all_gather");
        made.Add(kTorch, now + leaves_us + 2000, 6500 - leaves_us, "gloo:all_reduce");
      }
    }
    EXPECT_THAT(made.View({"stragglers"}).findings, IsEmpty());
  }
}

TEST(UncapturedRanks, ThatAreLaterStillClearACapturedRank) {
  for (const int64_t unseen_work_us : {1000, 9000}) {
    MadeJob made;
    const int64_t step_us = std::max<int64_t>(unseen_work_us, 3000) + 200;
    for (int rank = 0; rank < 3; ++rank) {
      made.AddRank(rank).set_world_size(4);
      const int64_t work_us = rank == 1 ? 3000 : 1000;
      for (int i = 0; i < 20; ++i) {
        made.Add(kTorch, step_us * i + work_us, step_us - work_us, "gloo:all_reduce");
      }
    }
    EXPECT_EQ(Blamed(made.View({"stragglers"})),
              unseen_work_us == 1000 ? std::vector{1} : std::vector<int>());
  }
}

TEST(Verdict, ListsWhatWasCheckedAndNeedsSomethingToJudge) {
  MadeJob healthy;
  DataParallelJob().AddTo(healthy);
  const Verdict verdict = healthy.View({"summary"}).verdict;
  EXPECT_THAT(verdict.without_findings, StartsWith("Nothing stands out."));
  EXPECT_THAT(verdict.checked, ElementsAre("Stragglers: 4 processes at 20 collectives.",
                                           "Slow steps: 4 processes."));
  EXPECT_THAT(verdict.not_checked, testing::IsSupersetOf<testing::Matcher<std::string>>(
                                       {StartsWith("Slow links"), HasSubstr("no GPU work"),
                                        StartsWith("Data loading"), StartsWith("Hangs")}));

  MadeJob bare;
  for (int rank = 0; rank < 2; ++rank) {
    bare.AddRank(rank);
    bare.Add(kPython, 0, 2'000'000, "t.py:1 main");
  }
  EXPECT_EQ(bare.View({"summary"}).verdict.without_findings,
            "The capture holds too little to judge.");
}

}  // namespace
}  // namespace planetrace::report
