#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using enum LineKind;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr int64_t kWindowUs = 2'000'000;

void AddOpenCall(MadeJob& job, const char* name) {
  job.Add(kPython, 0, kWindowUs, name, {Text(stat::kCut, "stop")});
}

// With a `size` of 0 it does not say how large its communicator is.
void AddCollectiveOf(MadeJob& job, int communicator, int size, int sequence, bool is_open) {
  std::vector<NamedStat> stats = {Int(stat::kCommunicator, communicator),
                                  Int(stat::kCollectiveSequence, sequence)};
  if (size > 0) stats.push_back(Int(stat::kCommunicatorSize, size));
  if (is_open) stats.push_back(Text(stat::kCut, "stop"));
  job.Add(kScopes, 1000 * sequence, is_open ? kWindowUs - 1000 * sequence : 500, "exchange", stats);
}

TEST(Hangs, RanksThatAreBusyInOneFunctionWaitForNobody) {
  MadeJob in_one_call;
  MadeJob in_many_calls;
  for (int rank = 0; rank < 4; ++rank) {
    in_one_call.AddRank(rank);
    AddOpenCall(in_one_call, rank == 3 ? "data.py:4 download" : "data.py:9 tokenize");
    in_many_calls.AddRank(rank);
    for (int64_t now = 0; now < kWindowUs; now += 100'000) {
      in_many_calls.Add(kPython, now, rank == 3 ? 70'000 : 90'000, "<built-in> run_backward");
    }
  }
  EXPECT_THAT(in_one_call.View({"stragglers"}).findings, IsEmpty());
  EXPECT_THAT(in_many_calls.View({"stragglers"}).findings, IsEmpty());
}

TEST(Hangs, AGapInTheSamplesOfAWaitingRankDoesNotMakeItAbsent) {
  const std::string barrier = "t.py:1:2 main;distributed_c10d.py:9:10 barrier";
  MadeJob job;
  for (int rank = 0; rank < 4; ++rank) {
    job.AddRank(rank).set_world_size(4);
    job.AddSamples(0, rank == 2 ? 900'000 : 1'100'000, barrier, {ThreadActivity::kBlocked});
    job.AddSamples(1'100'000, 900'000, barrier, {ThreadActivity::kBlocked});
  }
  EXPECT_THAT(job.View({"stragglers"}).findings, IsEmpty());
}

TEST(Hangs, AWaitThatEndedIsNone) {
  MadeJob job;
  for (int rank = 0; rank < 3; ++rank) {
    job.AddRank(rank);
    job.Add(kPython, 0, 1'700'000, rank == 0 ? "t.py:3 prepare" : "distributed_c10d.py:9 barrier");
    job.Add(kPython, 1'700'000, 300'000, "t.py:8 train");
  }
  EXPECT_THAT(job.View({"stragglers"}).findings, IsEmpty());
}

TEST(Hangs, ReadingALossCanWaitForARankAndAWorkerIsNone) {
  MadeJob job;
  for (int rank = 0; rank < 2; ++rank) {
    job.AddRank(rank);
    AddOpenCall(job, rank == 1 ? "t.py:3 save" : "<built-in method item of Tensor object>");
    job.AddRank(rank).set_pid(MadeJob::kMainThread + 1);
    for (int i = 0; i < 9; ++i) job.Add(kPython, 100'000 * i, 100'000, "queues.py:98 get");
  }
  EXPECT_THAT(Summaries(job.View({"stragglers"})),
              ElementsAre("Rank 1 on node is elsewhere while the others wait, in t.py:3 save"));
}

// Ranks 0 to 2 share a communicator, and rank 3 is not in it.
TEST(Hangs, OnlyAMemberOfTheCommunicatorCanBeAbsent) {
  for (const int size : {3, 0}) {
    MadeJob job;
    for (int rank = 0; rank < 4; ++rank) {
      job.AddRank(rank);
      AddOpenCall(job, "t.py:1 main");
      AddCollectiveOf(job, rank < 3 ? 7 : 8, rank < 3 ? size : 0, 1, /*is_open=*/false);
      if (rank < 2) AddCollectiveOf(job, 7, size, 2, /*is_open=*/true);
    }
    EXPECT_THAT(Blamed(job.View({"stragglers"})), ElementsAre(2));
  }
}

TEST(Hangs, NobodyIsAbsentFromACollectiveThatAllItsMembersEntered) {
  MadeJob job;
  for (int rank = 0; rank < 3; ++rank) {
    job.AddRank(rank);
    AddOpenCall(job, "t.py:1 main");
    if (rank < 2) AddCollectiveOf(job, 7, 2, 1, /*is_open=*/true);
  }
  const Report report = job.View({"stragglers"});
  ASSERT_THAT(Blamed(report), ElementsAre(kNoRank));
  EXPECT_EQ(report.findings[0].summary,
            "All members have entered exchange 1, and it does not finish");
}

TEST(Hangs, RanksThatGoOnMeetingInAnotherGroupAreNotAbsent) {
  MadeJob job;
  for (int rank = 0; rank < 5; ++rank) {
    job.AddRank(rank);
    AddOpenCall(job, "t.py:1 main");
    if (rank < 2) job.Add(kTorch, 0, kWindowUs, "gloo:barrier", {Text(stat::kCut, "stop")});
    for (int64_t now = 0; rank > 2 && now < kWindowUs; now += 100'000) {
      job.Add(kTorch, now, 1000, "gloo:all_reduce");
    }
  }
  EXPECT_THAT(Blamed(job.View({"stragglers"})), ElementsAre(2));
}

TEST(Hangs, ARankThatEnteredBeforeTheCaptureIsNotAbsent) {
  MadeJob job;
  for (int rank = 0; rank < 4; ++rank) {
    job.AddRank(rank);
    AddOpenCall(job, rank == 3 ? "t.py:3 save" : "distributed_c10d.py:9 barrier");
    if (rank < 2) job.Add(kTorch, 0, kWindowUs, "gloo:barrier", {Text(stat::kCut, "stop")});
  }
  EXPECT_THAT(Blamed(job.View({"stragglers"})), ElementsAre(3));
}

TEST(Hangs, ACollectiveThatIsAlwaysSlowIsNone) {
  MadeJob job;
  for (int rank = 0; rank < 2; ++rank) {
    job.AddRank(rank);
    job.Add(kTorch, 0, 1'100'000, "gloo:all_reduce");
    job.Add(kTorch, 1'200'000, 800'000, "gloo:all_reduce", {Text(stat::kCut, "stop")});
  }
  EXPECT_THAT(job.View({"stragglers"}).findings, IsEmpty());
}

TEST(Hangs, RanksThatAllWaitPointToTheOneThatWasNotCaptured) {
  MadeJob job;
  for (int rank = 0; rank < 3; ++rank) {
    job.AddRank(rank).set_world_size(4);
    job.Add(kTorch, 0, kWindowUs, "gloo:all_reduce", {Text(stat::kCut, "stop")});
  }
  const Report report = job.View({"summary"});
  ASSERT_THAT(Blamed(report), ElementsAre(kNoRank));
  EXPECT_EQ(report.findings[0].kind, "stalled");
  EXPECT_THAT(report.findings[0].evidence, Contains(HasSubstr("waiting for rank 3 of 4")));
}

}  // namespace
}  // namespace planetrace::report
