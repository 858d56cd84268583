#include "client/diagnose/hangs/hangs.h"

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

constexpr char kInBarrier[] = "t.py:1:2 main;distributed_c10d.py:9:10 barrier";

void AddQueued(MadeJob& job, const char* name, int sequence, int64_t at_us) {
  job.Add(kNccl, at_us, 0, name,
          {Text(stat::kCollective, name), Int(stat::kCommunicator, 7),
           Int(stat::kCommunicatorSize, 3), Int(stat::kCollectiveSequence, sequence)});
}

std::vector<Finding> HangsOf(MadeJob& job) {
  const std::unique_ptr<Profile> profile = *job.TryScan();
  return FindingsOnHangs(*profile, profile->jobs.at(0));
}

TEST(Hangs, AnEvaluationThatMostlyWaitsForItsGpuGetsTheTimeForWork) {
  for (const int64_t us : {5'000'000, 40'000'000}) {
    MadeJob job;
    for (int rank = 0; rank < 3; ++rank) {
      job.AddRank(rank).set_world_size(3);
      AddQueued(job, "AllReduce", 8, 1000);
      if (rank > 0) {
        AddQueued(job, "AllReduce", 9, 2000);
        job.AddSamples(0, us, kInBarrier);
      }
      for (int64_t now = 0; rank == 0 && now < us; now += 200'000) {
        job.AddSamples(now, 10'000, "t.py:1:3 main;t.py:5:6 evaluate;t.py:8:9 forward");
        job.AddSamples(now + 10'000, 190'000,
                       "t.py:1:3 main;t.py:5:7 evaluate;libcudart.so cudaStreamSynchronize");
      }
    }
    EXPECT_EQ(HangsOf(job).empty(), us < 30'000'000);
  }
}

TEST(Hangs, RanksThatAllSaveACheckpointGetTheTimeForWork) {
  for (const int64_t us : {15'000'000, 40'000'000}) {
    MadeJob job;
    for (int rank = 0; rank < 3; ++rank) {
      job.AddRank(rank).set_world_size(3);
      job.AddSamples(0, us,
                     "t.py:1:2 main;/site-packages/torch/distributed/checkpoint/a.py:1:2 save");
    }
    EXPECT_EQ(HangsOf(job).empty(), us < 30'000'000);
  }
}

TEST(Hangs, TheNameOfAScriptIsNoWait) {
  for (const char* stack : {"/job/distributed_train.py:1:2 log", "synchronize_bn.py:1:2 log",
                            "run.barrier.py:1:2 log", "mpi_train write_log"}) {
    MadeJob job;
    for (int rank = 0; rank < 3; ++rank) {
      job.AddRank(rank).set_world_size(3);
      job.AddSamples(0, 3'000'000, rank == 1 ? stack : kInBarrier, Blocked("futex"));
    }
    const std::vector<Finding> findings = HangsOf(job);
    ASSERT_EQ(findings.size(), 1) << stack;
    EXPECT_THAT(findings[0].ranks, ElementsAre(1)) << stack;
  }
}

// All have queued the same. Rank 2 did one of them before its recording began.
TEST(Hangs, ARankWithAShorterHistoryIsNotBehind) {
  MadeJob job;
  for (int rank = 0; rank < 3; ++rank) {
    job.AddRank(rank).set_world_size(3);
    if (rank < 2) AddQueued(job, "Broadcast", 4, 2'000'000);
    AddQueued(job, "AllReduce", 9, 4'000'000);
    const int64_t from_us = rank < 2 ? 0 : 3'000'000;
    job.AddSamples(from_us, 9'000'000 - from_us, "t.py:1:2 main", Blocked("clock_nanosleep"));
  }
  EXPECT_THAT(HangsOf(job), IsEmpty());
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
