#include <csignal>
#include <random>

#include "client/diagnose/hangs/hang_causes.h"
#include "proto/xplane/faults.h"
#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr char kLostPeer[] = "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer";

int64_t DeathTimeNs(int64_t us) { return SessionBuilder::kStartNs + us * 1000; }

v1::Process& AddRaisingRank(MadeJob& job, int rank, int64_t us, const std::string& exception) {
  v1::Process& process = job.AddRank(rank);
  job.AddSamples(0, us, "job.py:1:5 main");
  process.mutable_exit()->set_exception(exception);
  process.mutable_exit()->set_exception_time_ns(DeathTimeNs(us));
  return process;
}

v1::Process& AddKilledRank(MadeJob& job, int rank, int64_t last_seen_us, int64_t us, int signal) {
  v1::Process& process = job.AddRank(rank);
  job.AddSamples(0, last_seen_us, "job.py:1:5 main;job.py:10:12 load");
  process.mutable_exit()->set_signal(signal);
  process.mutable_exit()->set_time_ns(DeathTimeNs(us));
  return process;
}

std::vector<Finding> DeathsOf(MadeJob& job) {
  std::vector<Finding> findings = job.View({}).findings;
  std::erase_if(findings, [](const Finding& finding) { return finding.kind != "died"; });
  return findings;
}

TEST(Deaths, NoVictimIsNamedWhateverTheDelaysAndClockErrors) {
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  constexpr int kDeathUs = 500'000;
  constexpr int kBoundUs = 5000;
  for (int round = 0; round < 40; ++round) {
    MadeJob job;
    const int culprit = below(4);
    for (int rank = 0; rank < 4; ++rank) {
      job.AddHost(absl::StrCat("node-", rank), kBoundUs * 1000);
      const int us = kDeathUs + below(2 * kBoundUs) - kBoundUs;
      const int later_us = us + below(3000);
      if (rank != culprit && below(2) == 0) {
        AddRaisingRank(job, rank, later_us, kLostPeer);
      } else if (rank != culprit) {
        AddKilledRank(job, rank, later_us - below(100'000), later_us, SIGTERM);
      } else if (round % 2 == 0) {
        AddRaisingRank(job, rank, us, "ValueError: bad label");
      } else {
        AddKilledRank(job, rank, us - below(100'000), us + below(900'000), SIGKILL);
      }
    }
    const std::vector<Finding> deaths = DeathsOf(job);
    ASSERT_EQ(deaths.size(), 1) << round;
    EXPECT_THAT(deaths[0].ranks, ElementsAre(culprit)) << round;
  }
}

TEST(Deaths, RanksThatRaiseTheSameByThemselvesAreNoVictims) {
  constexpr char kMissing[] = "ModuleNotFoundError: No module named 'apex'";
  MadeJob all;
  for (int rank = 0; rank < 3; ++rank) AddRaisingRank(all, rank, 100'000 + rank * 30'000, kMissing);
  EXPECT_THAT(DeathsOf(all).at(0).ranks, IsEmpty());
  EXPECT_THAT(DeathsOf(all).at(0).summary, testing::StartsWith("Every rank raised ModuleNotFound"));
  MadeJob some;
  AddRaisingRank(some, 0, 200'000, kLostPeer);
  AddRaisingRank(some, 1, 150'000, kMissing);
  AddRaisingRank(some, 2, 100'000, kMissing);
  EXPECT_THAT(DeathsOf(some).at(0).ranks, ElementsAre(1, 2));
}

TEST(Deaths, ACancelledRunGivesWayToTheNextAndTheLatestDeathIsFirst) {
  MadeJob job;
  const auto add_run = [&](const std::string& name, int64_t start_us,
                           const std::string& exception) {
    for (int rank = 0; rank < 2; ++rank) {
      v1::Process& process = job.AddRank(rank);
      process.set_job(name);
      process.set_world_size(2);
      job.AddSamples(start_us, 100'000, "job.py:1:5 main");
      v1::Exit& exit = *process.mutable_exit();
      exit.set_time_ns(DeathTimeNs(start_us + 100'000 + rank * 1000));
      if (rank == 0 && !exception.empty()) {
        exit.set_exception(exception);
      } else {
        exit.set_signal(SIGTERM);
      }
    }
  };
  add_run("a", 0, "");
  add_run("b", 1'000'000, "KeyError: old");
  add_run("c", 2'000'000, "KeyError: new");
  const Report report = job.View({});
  EXPECT_THAT(Summaries(report),
              ElementsAre(HasSubstr("KeyError: new"), HasSubstr("KeyError: old")));
  EXPECT_THAT(report.notes_on_findings, Contains(HasSubstr("1 earlier run was ended by SIGTERM")));
}

TEST(Deaths, RanksThatTimeOutOrAreEndedTogetherAreNotAtFault) {
  MadeJob timed_out;
  AddRaisingRank(timed_out, 0, 100'000, kLostPeer);
  AddKilledRank(timed_out, 1, 600'000, 650'000, SIGKILL);
  MadeJob cancelled;
  for (int rank = 0; rank < 3; ++rank) AddKilledRank(cancelled, rank, 90'000, 100'000, SIGTERM);
  for (MadeJob* job : {&timed_out, &cancelled}) {
    const std::vector<Finding> deaths = DeathsOf(*job);
    ASSERT_EQ(deaths.size(), 1);
    EXPECT_THAT(deaths[0].ranks, IsEmpty());
  }
}

TEST(Deaths, ASchedulersSigtermBlamesNobodyHoweverItIsSpread) {
  for (const int64_t gap_us : {25'000, 400'000}) {
    for (const bool is_handled : {false, true}) {
      MadeJob job;
      for (int rank = 0; rank < 4; ++rank) {
        const int64_t us = 100'000 + rank * gap_us;
        v1::Process& process = AddKilledRank(job, rank, us - 1000, us, is_handled ? 0 : SIGTERM);
        if (is_handled) process.mutable_exit()->set_code(128 + SIGTERM);
      }
      const Finding died = DeathsOf(job).at(0);
      EXPECT_THAT(died.ranks, IsEmpty());
      EXPECT_THAT(died.summary, HasSubstr("lost ranks 0-3"));
    }
  }

  MadeJob on_two_hosts;
  AddKilledRank(on_two_hosts, 0, 90'000, 100'000, SIGTERM);
  on_two_hosts.AddHost("other");
  AddRaisingRank(on_two_hosts, 1, 130'000, kLostPeer).mutable_exit()->set_signal(SIGTERM);
  EXPECT_THAT(DeathsOf(on_two_hosts).at(0).ranks, IsEmpty());
}

TEST(Deaths, ASigtermForOneRankNamesItUnlessItsPeersHadTimedOut) {
  for (const int64_t raised_us : {95'000, 105'000, 300'000}) {
    MadeJob job;
    AddKilledRank(job, 0, 90'000, 100'000, SIGTERM);
    AddRaisingRank(job, 1, raised_us, kLostPeer).mutable_exit()->set_signal(SIGTERM);
    EXPECT_THAT(DeathsOf(job).at(0).ranks, ElementsAre(0)) << raised_us;
  }
  MadeJob job;
  AddKilledRank(job, 0, 90'000, 100'000, SIGTERM);
  AddRaisingRank(job, 1, 95'000, "RuntimeError: [gloo/transport/tcp/buffer.cc] Timed out waiting");
  EXPECT_THAT(DeathsOf(job).at(0).ranks, IsEmpty());
}

TEST(Deaths, WhatAPeersDeathCausesBlamesNobodyWhileARankIsMissing) {
  const auto death_of = [](int world_size, const std::string& exception, int signal) {
    MadeJob job;
    v1::Process& process = exception.empty() ? AddKilledRank(job, 0, 90'000, 100'000, signal)
                                             : AddRaisingRank(job, 0, 100'000, exception);
    if (exception.empty() && signal == 0) process.mutable_exit()->set_code(1);
    process.set_world_size(world_size);
    return DeathsOf(job).at(0);
  };
  const std::pair<const char*, int> effects[] = {
      {"ConnectionResetError: reset", 0}, {"BrokenPipeError", 0}, {"", SIGTERM}, {"", 0}};
  for (const auto& [exception, signal] : effects) {
    EXPECT_THAT(death_of(1, exception, signal).ranks, ElementsAre(0)) << exception << signal;
    const Finding finding = death_of(2, exception, signal);
    EXPECT_THAT(finding.ranks, IsEmpty()) << exception << signal;
    EXPECT_THAT(finding.summary, HasSubstr("may have gone first: rank 0"));
    EXPECT_THAT(finding.advice, HasSubstr("the ranks that this report lacks"));
  }
  EXPECT_THAT(death_of(2, "ValueError: bad label", 0).ranks, ElementsAre(0));
  EXPECT_THAT(death_of(2, "", SIGSEGV).ranks, ElementsAre(0));
}

TEST(Deaths, AnAbortLongAfterAQueuedCollectiveIsTheWatchdogsUnlessStepsWentOn) {
  for (const int steps : {1, 49}) {
    MadeJob job;
    AddKilledRank(job, 0, 5'000'000, 5'000'000, SIGABRT).set_world_size(2);
    job.Add(LineKind::kNccl, 50'000, 0, "AllReduce",
            {Text(stat::kCollective, "AllReduce"), Int(stat::kCommunicator, 7),
             Int(stat::kCollectiveSequence, 9)});
    for (int i = 0; i < steps; ++i) job.AddStep(20 + i, int64_t{100'000} * i, 100'000);
    EXPECT_EQ(DeathsOf(job).at(0).ranks.empty(), steps == 1);
  }
}

TEST(Deaths, CtrlCAndWorkersThatEndBesideAHealthyRankAreNone) {
  MadeJob interrupted;
  AddRaisingRank(interrupted, 0, 100'000, "KeyboardInterrupt");
  AddRaisingRank(interrupted, 1, 101'000, kLostPeer);
  EXPECT_THAT(DeathsOf(interrupted), IsEmpty());

  MadeJob healthy;
  healthy.AddRank(0).set_role(kRankRole);
  AddKilledRank(healthy, 0, 90'000, 100'000, SIGTERM).set_role(kWorkerRole);
  AddKilledRank(healthy, 0, 90'000, 100'000, SIGKILL).set_role(kWorkerRole);
  EXPECT_THAT(DeathsOf(healthy), IsEmpty());
}

TEST(Deaths, AHelperThatAnotherRankKilledIsNotTheCause) {
  MadeJob job;
  job.AddRank(0).set_role(kRankRole);
  AddKilledRank(job, 0, 90'000, 100'000, SIGKILL).set_role(kWorkerRole);
  AddRaisingRank(job, 1, 900'000, "ValueError: bad label").set_role(kRankRole);
  EXPECT_THAT(DeathsOf(job).at(0).ranks, ElementsAre(1));
}

TEST(Deaths, ARankThatClosesItsConnectionsBeforeItsExceptionIsSeenIsStillTheCause) {
  MadeJob job;
  AddRaisingRank(job, 0, 100'000, kLostPeer);
  AddRaisingRank(job, 1, 900'000, "ValueError: bad label");
  EXPECT_THAT(DeathsOf(job).at(0).ranks, ElementsAre(1));
}

TEST(Deaths, ASurvivorWithNoSamplesIsNotBlamedForAnEarlierExit) {
  MadeJob job;
  AddKilledRank(job, 0, 90'000, 100'000, 0).mutable_exit()->set_code(1);
  v1::Exit& later = *job.AddRank(1).mutable_exit();
  later.set_signal(SIGKILL);
  later.set_time_ns(DeathTimeNs(900'000));
  EXPECT_THAT(DeathsOf(job).at(0).ranks, ElementsAre(0));
}

TEST(Deaths, NoGpuIsSuspectedForAnXidThatAProgramBringsAbout) {
  const auto cause_of = [](int64_t xid) {
    return hang::CauseOfFault({.name = std::string(fault::kXid), .xid = xid});
  };
  for (const int xid : {13, 31, 43, 45}) EXPECT_EQ(cause_of(xid), RootCause::kUnknown) << xid;
  for (const int xid : {48, 79, 109, 999}) EXPECT_EQ(cause_of(xid), RootCause::kGpu) << xid;
}

TEST(Deaths, HaveACauseAndAdvice) {
  const std::pair<const char*, RootCause> cases[] = {
      {"ValueError: bad label", RootCause::kCode},
      {"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", RootCause::kMemory},
      {"RuntimeError: CUDA error: an illegal memory access was encountered", RootCause::kGpu},
      {"torch.AcceleratorError: CUDA error: device-side assert triggered", RootCause::kCode},
      {"XlaRuntimeError: INTERNAL: CUDA error: CUDA_ERROR_ASSERT", RootCause::kCode},
      {"RuntimeError: DataLoader worker (pid 7) exited unexpectedly", RootCause::kLoader},
      {kLostPeer, RootCause::kNetwork}};
  for (const auto& [exception, cause] : cases) {
    MadeJob job;
    AddRaisingRank(job, 0, 100'000, exception);
    const Finding died = DeathsOf(job).at(0);
    EXPECT_EQ(died.cause, cause) << exception;
    EXPECT_FALSE(died.advice.empty());
  }
  for (const bool out_of_memory : {false, true}) {
    MadeJob job;
    AddKilledRank(job, 0, 90'000, 100'000, SIGKILL)
        .mutable_exit()
        ->set_out_of_memory(out_of_memory);
    EXPECT_EQ(DeathsOf(job).at(0).cause, out_of_memory ? RootCause::kMemory : RootCause::kUnknown);
  }
}

TEST(Deaths, RanksThatHangAfterOneAreVictims) {
  MadeJob job;
  AddKilledRank(job, 0, 900'000, 1'000'000, SIGKILL);
  for (int rank = 1; rank < 3; ++rank) {
    job.AddRank(rank);
    job.Add(LineKind::kTorch, 1'100'000, 9'000'000, "gloo:all_reduce", {Text(stat::kCut, "stop")});
  }
  const std::vector<Finding> findings = job.View({}).findings;
  ASSERT_EQ(findings.size(), 1);
  EXPECT_THAT(findings[0].ranks, ElementsAre(0));
  EXPECT_THAT(findings[0].evidence, Contains("It leaves ranks 1-2 waiting in gloo:all_reduce."));
}

TEST(Deaths, AKilledWorkerIsNamedBeforeItsRank) {
  MadeJob job;
  AddRaisingRank(job, 3, 300'000, "RuntimeError: DataLoader worker died").set_role(kRankRole);
  AddKilledRank(job, 3, 90'000, 100'000, SIGKILL).set_role(kWorkerRole);
  const Finding died = DeathsOf(job).at(0);
  EXPECT_THAT(died.summary, HasSubstr("a worker, was killed by SIGKILL"));
  EXPECT_THAT(died.ranks, ElementsAre(3));
  EXPECT_THAT(died.evidence, Contains(HasSubstr("job.py:5 main > job.py:12 load")));
}

}  // namespace
}  // namespace planetrace::report
