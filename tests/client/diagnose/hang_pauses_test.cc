// What tells a hang from a pause, and what a finding says of the rank that is stuck.
#include <csignal>

#include "client/diagnose/hangs/hangs.h"
#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr char kLoopLine[] = "t.py:1:5 train";
constexpr char kOnLock[] = "t.py:1:6 train;t.py:20:22 log_metrics";
constexpr char kOnLoader[] =
    "t.py:1:3 train;/site-packages/torch/utils/data/dataloader.py:9:9 _get_data";

// Ranks that make 20 steps, after which the last of them does not come to the all-reduce.
struct StoppedJob {
  int ranks = 3;
  int64_t wait_us = 5'000'000;
  int64_t checkpoint_us = 0;  // Step 10 is this much longer.
  std::string stack = kOnLock;
  Sample state = Blocked("futex");
  // Adds to the last rank, which is there from that time on.
  std::function<void(MadeJob&, int64_t)> add_more = [](MadeJob&, int64_t) {};
  std::function<void(int, v1::Process&, int64_t)> edit = [](int, v1::Process&, int64_t) {};

  void AddAllReduce(MadeJob& job, int sequence, int64_t start_us, int64_t us, bool is_open) const {
    if (ranks == 1) return;
    std::vector<NamedStat> stats = {Text(stat::kCollective, "all_reduce"),
                                    Int(stat::kCommunicator, 7),
                                    Int(stat::kCollectiveSequence, sequence)};
    if (is_open) stats.push_back(Text(stat::kCut, "stop"));
    job.Add(LineKind::kCollectives, start_us, us, "all_reduce", stats);
  }

  void AddTo(MadeJob& job) const {
    for (int rank = 0; rank < ranks; ++rank) {
      v1::Process& process = job.AddRank(rank);
      process.set_world_size(ranks);
      int64_t now = 0;
      for (int step = 1; step <= 20; ++step) {
        const int64_t us = 50'000 + (step == 10 ? checkpoint_us : 0);
        job.AddStep(step, now, us);
        job.AddSamples(now, us, std::string(kLoopLine) + ";t.py:30:31 forward");
        now += us;
        AddAllReduce(job, step, now - 1000, 1000, /*is_open=*/false);
      }
      edit(rank, process, now + wait_us);
      if (rank == ranks - 1) {
        if (!stack.empty()) job.AddSamples(now, wait_us, stack, state);
        add_more(job, now);
      } else {
        AddAllReduce(job, 21, now, wait_us, /*is_open=*/true);
        job.AddSamples(now, wait_us, "t.py:1:7 train;distributed_c10d.py:1:2 all_reduce",
                       Blocked("futex"));
      }
    }
  }

  std::vector<Finding> Findings() const {
    MadeJob job;
    AddTo(job);
    std::vector<Finding> findings = job.View({}).findings;
    std::erase_if(findings,
                  [](const Finding& one) { return !IsAboutHang(one) && one.kind != "died"; });
    return findings;
  }
};

TEST(HangOrPause, AWaitIsAHangOnceItOutlastsTheJobsOwnPauses) {
  EXPECT_EQ(StoppedJob().Findings().size(), 1);
  EXPECT_THAT(StoppedJob{.wait_us = 1'200'000}.Findings(), IsEmpty());
  EXPECT_THAT(StoppedJob{.checkpoint_us = 4'000'000}.Findings(), IsEmpty());
  EXPECT_EQ((StoppedJob{.wait_us = 9'000'000, .checkpoint_us = 4'000'000}.Findings().size()), 1);
}

TEST(HangOrPause, AWaitThatIsNoHangYetIsNoted) {
  MadeJob job;
  StoppedJob{.checkpoint_us = 4'000'000}.AddTo(job);
  const std::unique_ptr<Profile> profile = *job.TryScan();
  std::vector<std::string> notes;
  EXPECT_THAT(FindingsOnHangs(*profile, profile->jobs[0], &notes), IsEmpty());
  EXPECT_THAT(notes, testing::ElementsAre(HasSubstr(
                         "ranks 0-1 have waited 5 s for rank 2, in t.py:22 log_metrics")));
}

TEST(HangOrPause, AHangComesBeforeAChangeFromTheBaseline) {
  MadeJob job;
  StoppedJob().AddTo(job);
  MadeJob baseline;
  baseline.AddRank(0);
  for (int64_t step = 0; step < 10; ++step) baseline.AddStep(100 + step, 10 * step, 10);
  EXPECT_THAT(Verdicts(job.View({}, {}, &baseline)),
              testing::ElementsAre("absent 2", "step_time_change "));
}

TEST(HangOrPause, WorkAndCompilationGetLonger) {
  StoppedJob compiles{
      .wait_us = 90'000'000,
      .stack = "t.py:1:5 train;/site-packages/torch/_dynamo/convert_frame.py:1:2 _compile"};
  EXPECT_THAT(compiles.Findings(), IsEmpty());
  compiles.wait_us = 700'000'000;
  EXPECT_EQ(compiles.Findings().at(0).cause, RootCause::kCompile);

  StoppedJob evaluates{.stack = ""};
  evaluates.add_more = [&](MadeJob& job, int64_t from_us) {
    for (int i = 0; i < evaluates.wait_us / 100'000; ++i) {
      job.AddSamples(from_us + int64_t{100'000} * i, 100'000,
                     absl::StrCat("t.py:1:9 train;t.py:40:41 layer", i % 10));
    }
  };
  EXPECT_THAT(evaluates.Findings(), IsEmpty());
  evaluates.wait_us = 40'000'000;
  EXPECT_THAT(evaluates.Findings().at(0).ranks, ElementsAre(2));
}

TEST(HangOrPause, OneLongerCallDoesNotEndTheTimeForWork) {
  for (const int64_t call_us : {600'000, 1'200'000, 3'000'000}) {
    StoppedJob job{.stack = ""};
    job.add_more = [&](MadeJob& made, int64_t from_us) {
      const int64_t until_us = from_us + job.wait_us - call_us;
      for (int64_t now = from_us; now < until_us; now += 50'000) {
        made.AddSamples(now, 50'000, absl::StrCat("t.py:40:41 layer", now / 50'000 % 10));
      }
      made.AddSamples(until_us, call_us, "t.py:50:51 score");
    };
    EXPECT_EQ(job.Findings().empty(), call_us < 2'000'000) << call_us;
  }
}

TEST(HangOrPause, ACaptureThatEndsInALongStepShowsNone) {
  MadeJob job;
  for (int rank = 0; rank < 2; ++rank) {
    job.AddRank(rank);
    job.Add(
        LineKind::kScopes, 0, 10'000'000, "train",
        {Int(stat::kIsRoot, 1), Int(stat::kStepNumber, 50), Text(stat::kCut, "start and stop")});
    job.AddSamples(0, 10'000'000, rank == 0 ? "t.py:1:2 backward" : "t.py:5:6 forward");
    if (rank == 1) continue;
    job.Add(LineKind::kTorch, 7'000'000, 3'000'000, "gloo:all_reduce", {Text(stat::kCut, "stop")});
  }
  EXPECT_THAT(job.View({"stragglers"}).findings, IsEmpty());
}

TEST(HangOrPause, RanksThatWaitForAnIdleServerDoNotHang) {
  for (const bool is_idle : {true, false}) {
    MadeJob job;
    job.AddRank(0);
    job.AddSamples(0, 3'000'000,
                   is_idle ? "s.py:1:2 serve;/lib/python3/selectors.py:1:2 select" : kOnLock,
                   Blocked(is_idle ? "epoll_wait" : "futex"));
    job.AddRank(1);
    job.Add(LineKind::kTorch, 0, 3'000'000, "gloo:broadcast", {Text(stat::kCut, "stop")});
    EXPECT_EQ(job.View({"stragglers"}).findings.empty(), is_idle);
  }
}

TEST(Standstill, OneProcessThatMadeStepsAndIsBlocked) {
  const Finding finding = StoppedJob{.ranks = 1}.Findings().at(0);
  EXPECT_EQ(finding.kind, "stalled");
  EXPECT_EQ(finding.summary, "Rank 0 on node stands still, in t.py:22 log_metrics");
  EXPECT_THAT(finding.evidence, Contains(HasSubstr("no step for 5 s, where a step takes 50 ms")));
}

TEST(Standstill, InASynchronizationIsPlainlyAWaitForTheGpu) {
  const Finding finding =
      StoppedJob{.ranks = 1, .stack = "t.py:1:5 train;libcuda.so cuStreamSynchronize"}
          .Findings()
          .at(0);
  EXPECT_THAT(finding.evidence, Contains(HasSubstr("It is waiting for its GPU, in ")));
  EXPECT_THAT(finding.advice, HasSubstr("a kernel that does not end"));
}

TEST(Standstill, IsNotALoopThatSleepsOrAServerThatIdles) {
  EXPECT_THAT(
      (StoppedJob{.ranks = 1, .stack = kLoopLine, .state = Blocked("clock_nanosleep")}.Findings()),
      IsEmpty());
  EXPECT_THAT(
      (StoppedJob{.ranks = 1, .stack = "t.py:1:5 train;/lib/python3/queue.py:1:2 get"}.Findings()),
      IsEmpty());
}

TEST(Standstill, IsNotAJobThatHasLeftItsLoop) {
  for (const bool has_left : {true, false}) {
    MadeJob job;
    job.AddRank(0);
    const std::string loop = "t.py:1:2 main;t.py:10:11 train;";
    for (int64_t step = 0; step < 20; ++step) {
      job.AddStep(step, step * 50'000, 50'000);
      job.AddSamples(step * 50'000, 25'000, loop + "t.py:20:21 forward");
      job.AddSamples(step * 50'000 + 25'000, 25'000, loop + "t.py:30:31 update");
    }
    job.AddSamples(1'000'000, 5'000'000, (has_left ? "t.py:1:3 main;" : loop) + "t.py:40:41 upload",
                   Blocked("sendto"));
    const std::unique_ptr<Profile> profile = *job.TryScan();
    EXPECT_EQ(FindingsOnHangs(*profile, profile->jobs[0]).empty(), has_left);
  }
}

TEST(Standstill, ALoaderWhoseWorkerIsBusyGetsTheTimeForWork) {
  StoppedJob job{.ranks = 1, .stack = kOnLoader, .state = Blocked("poll")};
  int64_t busy_us = job.wait_us;
  job.add_more = [&](MadeJob& made, int64_t from_us) {
    made.AddRank(0).set_role(kWorkerRole);
    made.AddSamples(from_us, busy_us, "d.py:7:9 shuffle");
  };
  EXPECT_THAT(job.Findings(), IsEmpty());
  busy_us = 500'000;
  EXPECT_EQ(job.Findings().size(), 1);
  busy_us = job.wait_us = 40'000'000;
  EXPECT_EQ(job.Findings().size(), 1);
}

TEST(Standstill, ShowsAfterALongFirstStepAndMoreStepsThanAreListed) {
  for (const bool is_in_step : {false, true}) {
    for (const int64_t wait_us : {1'200'000, 5'000'000}) {
      MadeJob job;
      job.AddRank(0);
      int64_t now = 0;
      for (int step = 0; step < 300; ++step) {
        const int64_t us = step == 0 ? 300'000'000 : 50'000;
        job.AddStep(step, now, us);
        job.AddSamples(now, us, kLoopLine);
        now += us;
      }
      job.AddSamples(now, wait_us, kOnLock, Blocked("futex"));
      if (is_in_step) {
        job.Add(LineKind::kScopes, now, wait_us, "train",
                {Int(stat::kIsRoot, 1), Int(stat::kStepNumber, 300), Text(stat::kCut, "stop")});
      }
      const std::unique_ptr<Profile> profile = *job.TryScan();
      profile->processes[0].steps.resize(20);
      profile->processes[0].has_more_steps = true;
      const std::vector<Finding> findings = FindingsOnHangs(*profile, profile->jobs[0]);
      ASSERT_EQ(findings.size(), wait_us > 2'000'000 ? 1 : 0) << is_in_step;
      if (findings.empty()) continue;
      EXPECT_THAT(findings[0].evidence, Contains(HasSubstr("no step for 5 s")));
    }
  }
}

TEST(HangCauses, ARankThatItsOwnTimeoutEndsInAHangIsAVictim) {
  for (const char* exception : {"TimeoutError: no progress", "RuntimeError: step took too long"}) {
    StoppedJob job;
    job.edit = [&](int rank, v1::Process& process, int64_t end_us) {
      if (rank != 0) return;
      process.mutable_exit()->set_exception(exception);
      process.mutable_exit()->set_exception_time_ns(SessionBuilder::kStartNs + end_us * 1000);
    };
    const std::vector<Finding> findings = job.Findings();
    ASSERT_EQ(findings.size(), 2) << exception;
    EXPECT_THAT(findings[0].ranks, IsEmpty());
    EXPECT_THAT(findings[1].ranks, ElementsAre(2));
  }
}

TEST(HangCauses, AStoppedRankThatIsAloneOnItsHostIsNamedIfItsDaemonMissesIt) {
  MadeJob job;
  StoppedJob{.stack = ""}.AddTo(job);
  const std::unique_ptr<Profile> profile = *job.TryScan();
  profile->hosts.push_back({.name = "other"});
  profile->processes[2].host = 1;
  const auto blamed = [&](const char* of_host, const char* of_process) {
    profile->hosts[1].status = of_host;
    profile->processes[2].status = of_process;
    return FindingsOnHangs(*profile, profile->jobs[0]).at(0).ranks;
  };
  EXPECT_THAT(blamed(kComplete, kPartial), ElementsAre(2));
  EXPECT_THAT(blamed(kPartial, kPartial), IsEmpty());
  EXPECT_THAT(blamed(kComplete, kComplete), IsEmpty());
}

TEST(HangCauses, SayWhatTheRankIsBlockedOn) {
  const Finding locked = StoppedJob().Findings().at(0);
  EXPECT_EQ(locked.cause, RootCause::kCode);
  EXPECT_THAT(locked.evidence,
              Contains("It is blocked on a lock, in t.py:6 train > t.py:22 log_metrics."));
  EXPECT_THAT(locked.advice, HasSubstr("t.py:22 log_metrics"));
  EXPECT_EQ(locked.when.ps(), 5'000'000'000'000);
  ASSERT_EQ(locked.waits.size(), 1);
  EXPECT_THAT(locked.waits[0].waiting, ElementsAre(0, 1));
  EXPECT_THAT(locked.waits[0].awaited, ElementsAre(2));
  EXPECT_EQ(StoppedJob{.state = Blocked("pread64")}.Findings().at(0).cause, RootCause::kIo);
}

TEST(HangCauses, NameTheThreadThatHoldsTheGil) {
  StoppedJob job{.state = {.activity = ThreadActivity::kWaitingForGil, .gil_holder = 7}};
  job.add_more = [](MadeJob& made, int64_t from_us) {
    made.AddSamples(from_us, 5'000'000, "m.py:3:4 match_all", {}, 7, "monitor");
  };
  const Finding finding = job.Findings().at(0);
  EXPECT_EQ(finding.cause, RootCause::kGil);
  EXPECT_THAT(finding.summary, EndsWith("as the GIL is held in m.py:4 match_all"));
}

TEST(HangCauses, NameTheLineOfTheWorkerThatIsStuck) {
  StoppedJob job{.stack = kOnLoader, .state = Blocked("poll")};
  job.add_more = [](MadeJob& made, int64_t from_us) {
    for (const char* stack :
         {"worker.py:1:2 _worker_loop;/lib/python3/queue.py:1:2 get",
          "/site-packages/torch/utils/data/_utils/fetch.py:1:2 fetch;d.py:7:9 read_shard"}) {
      made.AddRank(2).set_role(kWorkerRole);
      made.AddSamples(from_us, 5'000'000, stack, Blocked("read"));
    }
  };
  const Finding finding = job.Findings().at(0);
  EXPECT_EQ(finding.cause, RootCause::kLoader);
  EXPECT_THAT(finding.summary, EndsWith("as a loader worker is stuck in d.py:9 read_shard"));
}

TEST(HangCauses, ARankThatTheWatchdogEndsInAHangIsAVictim) {
  StoppedJob job;
  job.edit = [](int rank, v1::Process& process, int64_t end_us) {
    process.mutable_exit()->set_signal(rank == 0 ? SIGKILL : SIGTERM);
    process.mutable_exit()->set_time_ns(SessionBuilder::kStartNs +
                                        (end_us + 100'000 * rank) * 1000);
  };
  const std::vector<Finding> findings = job.Findings();
  ASSERT_EQ(findings.size(), 2);
  EXPECT_THAT(findings[0].summary, HasSubstr("The job hung, and then rank 0"));
  EXPECT_THAT(findings[0].ranks, IsEmpty());
  EXPECT_THAT(findings[1].ranks, ElementsAre(2));
}

}  // namespace
}  // namespace planetrace::report
