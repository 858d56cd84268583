#include <random>

#include "proto/xplane/compression.h"
#include "proto/xplane/faults.h"
#include "tests/client/replay/lockstep_job.h"
#include "tests/support/summed_up.h"

namespace planetrace::report {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// With 40 steps of two calls each, these are room for all, and for the last few steps.
constexpr uint32_t kRoomForAll = 1000;
constexpr uint32_t kRoomForSome = 50;

LockstepJob WithSlowRank(int ranks, int slow) {
  return {.ranks = ranks, .steps = 40, .work_us = [slow](int rank, int step) {
            return (rank == slow ? 12'000 : 8000) + (rank * 7 + step * 13) % 50;
          }};
}

Report ReportKeeping(MadeJob& job, size_t max_kept) { return job.View({}, {.max_kept = max_kept}); }

TEST(FoldedCalls, LeaveEveryStepToBeCompared) {
  MadeJob job;
  LockstepJob plan = WithSlowRank(8, -1);
  plan.work_us = [](int rank, int step) {
    return rank == 5 && step % 4 == 2 && step < 15 ? 50'000 : 8000;
  };
  plan.AddTo(job);
  const auto profile = *job.TryScan({.max_kept = kRoomForSome});
  const ProcessProfile& process = profile->processes[0];
  EXPECT_EQ(process.collectives.size(), kRoomForSome / 3 + 1);
  EXPECT_EQ(process.folding->waited_ps.size(), 40);
  // All the stalls come before the first call that is kept.
  const Report report = ReportKeeping(job, kRoomForSome);
  EXPECT_THAT(Verdicts(report), Contains("slow_steps 5"));
  EXPECT_NEAR(*report.findings[0].speedup, *ReportKeeping(job, kRoomForAll).findings[0].speedup,
              0.02);
}

TEST(FoldedCalls, KeepEachStepsTimeInCollectives) {
  std::mt19937 random(3);
  for (int round = 0; round < 10; ++round) {
    MadeJob job;
    WithSlowRank(4, static_cast<int>(random() % 4)).AddTo(job);
    const size_t max_kept = 40 + random() % 40;
    const auto whole = *job.TryScan();
    const auto folded = *job.TryScan({.max_kept = max_kept});
    for (size_t i = 0; i < whole->processes.size(); ++i) {
      const ProcessProfile& process = folded->processes[i];
      ASSERT_TRUE(process.folding);
      EXPECT_LE(process.collectives.size(), max_kept);
      EXPECT_EQ(process.collectives.back().end_ps, whole->processes[i].collectives.back().end_ps);
      for (size_t step = 0; step < process.steps.size(); ++step) {
        EXPECT_EQ(process.steps[step].collective_ps, whole->processes[i].steps[step].collective_ps);
        EXPECT_EQ(process.folding->waited_ps[step], process.steps[step].collective_ps);
      }
    }
  }
}

// Each step has more calls than a list holds, as with tensor parallelism on thousands of ranks.
void AddChattyJob(MadeJob& job, int slow_rank, int64_t slow_transfer_us) {
  constexpr int kCalls = 30;
  const auto work_us = [&](int rank) { return rank == slow_rank ? 450 : 300; };
  const auto call_us = [&](int rank) {
    return std::max(work_us(rank & ~1), work_us(rank | 1)) + (rank < 2 ? slow_transfer_us : 100);
  };
  int64_t step_us = 0;
  for (int rank = 0; rank < 8; ++rank) step_us = std::max(step_us, kCalls * call_us(rank) + 500);
  for (int rank = 0; rank < 8; ++rank) {
    job.AddHost(absl::StrCat("node-", rank), 10'000);
    job.AddRank(rank).set_world_size(8);
    for (int step = 0; step < 12; ++step) {
      int64_t now = 1000 + step * step_us;
      job.AddStep(100 + step, now, step_us);
      for (int call = 0; call < kCalls; ++call, now += call_us(rank)) {
        job.Add(LineKind::kStream, now, work_us(rank), "gemm", {}, 7);
        AddKernelCall(job, now + work_us(rank), now + call_us(rank), "AllReduce", 2 + rank / 2,
                      {Int(stat::kCollectiveSequence, step * kCalls + call),
                       Int(stat::kCollectiveBytes, 8 << 20)});
      }
      AddKernelCall(job, now, 1000 + (step + 1) * step_us, "AllReduce", 1,
                    {Int(stat::kCollectiveSequence, step), Int(stat::kCollectiveBytes, 4)});
    }
  }
}

TEST(FoldedCalls, NameTheSlowRankAndNotItsPartnerThoughNoStepFits) {
  MadeJob job;
  AddChattyJob(job, 3, 100);
  const Report report = ReportKeeping(job, 20);
  EXPECT_EQ(Verdicts(report)[0], "straggler 3");
  EXPECT_NEAR(*report.findings[0].speedup, 17.0 / 12.5, 0.02);
  EXPECT_THAT(report.notes, Contains(HasSubstr("only the time that it waited in each")));
}

TEST(FoldedCalls, ShowASlowLink) {
  MadeJob job;
  AddChattyJob(job, -1, 300);
  const Report report = ReportKeeping(job, 20);
  EXPECT_EQ(Summaries(report)[0], "Transfers among ranks 0-1 are slow");
  EXPECT_NEAR(*report.findings[0].speedup, 18.5 / 12.5, 0.06);
}

TEST(SummariesOfDaemons, GiveTheVerdictOfAllEventsFromTheDetailOfAFewRanks) {
  for (const uint32_t max_kept : {kRoomForAll, kRoomForSome}) {
    MadeJob job;
    WithSlowRank(32, 21).AddTo(job);
    const Report whole = ReportKeeping(job, max_kept);
    SummedUp summed_up(job.session(), max_kept);
    const Judged judged = *summed_up.Judge();
    EXPECT_EQ(Verdicts(whole)[0], "straggler 21");
    EXPECT_EQ(Summaries(judged.report), Summaries(whole));
    EXPECT_EQ(judged.report.findings[0].evidence, whole.findings[0].evidence);
    EXPECT_EQ(judged.report.findings[0].speedup, whole.findings[0].speedup);
    EXPECT_EQ(judged.report.events, whole.events);
    EXPECT_THAT(judged.report.missing, IsEmpty());
    EXPECT_FALSE(judged.profile->processes[21].is_summary);
    EXPECT_LE(summed_up.processes_in_detail(), 10);
    EXPECT_THAT(judged.report.notes, Contains(HasSubstr("there is only a summary")));
  }
}

TEST(SummariesOfDaemons, KeepTheLatestOfTooManySteps) {
  MadeJob job;
  LockstepJob plan = WithSlowRank(16, -1);
  plan.steps = 100;
  plan.work_us = [](int rank, int step) {
    return rank == 9 && step > 80 && step % 4 == 1 ? 100'000 : 8000;
  };
  plan.AddTo(job);
  SummedUp summed_up(job.session(), 30);
  const Judged judged = *summed_up.Judge();
  EXPECT_EQ(Verdicts(judged.report)[0], "slow_steps 9");
  for (const ProcessProfile& process : judged.profile->processes) {
    EXPECT_EQ(process.steps[0].number, 170);
    EXPECT_EQ(process.step_times.count(), 100);
    EXPECT_NEAR(process.step_times.total_ns(), plan.TotalUs() * 1000, plan.TotalUs() * 50);
  }
  EXPECT_THAT(judged.report.notes_on_findings, Contains(HasSubstr("Only the last 30 steps")));
}

TEST(SummariesOfDaemons, OneVeryLongStepAmongManyKeepsItsWeight) {
  MadeJob job;
  job.AddRank(0);
  for (int64_t step = 0, now = 0; step < 1000; ++step) {
    const int64_t us = step == 500 ? 6'000'000 : 10'000;
    job.AddStep(100 + step, std::exchange(now, now + us), us);
  }
  SummedUp summed_up(job.session(), 30);
  const Judged judged = *JudgeSession(summed_up.folder(), "job", Format::kJson);
  const Durations& times = judged.profile->processes[0].step_times;
  EXPECT_NEAR(times.mean_ns(), 15.99e6, 0.01e6);
  EXPECT_EQ(times.max_ns(), 6e9);
  EXPECT_NEAR(times.PercentileNs(50), 10e6, 0.1e6);
}

TEST(SummariesOfDaemons, KeepTheLatestCollectivesOfAProcessWithNoSteps) {
  MadeJob job;
  job.AddRank(0);
  // They come at no fixed pace, so that they do not pass for steps.
  for (int64_t call = 0; call < 100; ++call) {
    AddKernelCall(job, call * call * 100, call * call * 100 + 50, "AllReduce",
                  static_cast<int>(call), {});
  }
  SummedUp summed_up(job.session(), 30);
  const Judged judged = *JudgeSession(summed_up.folder(), "job", Format::kJson);
  const ProcessProfile& process = judged.profile->processes[0];
  ASSERT_THAT(process.steps, IsEmpty());
  ASSERT_EQ(process.collectives.size(), 30);
  EXPECT_EQ(process.collectives[0].communicator, 70);
}

TEST(LostRanks, MayBeWhatTheOthersWaitFor) {
  MadeJob job;
  const LockstepJob plan{.work_us = [](int rank, int) { return rank == 3 ? 20'000 : 8000; }};
  for (int rank = 0; rank < plan.ranks; ++rank) {
    job.AddHost(absl::StrCat("node-", rank));
    job.AddRank(rank).set_world_size(plan.ranks);
    for (int step = 0; step < plan.steps && rank != 3; ++step) {
      plan.AddStep(job, rank, step, 1000 + step * plan.StepUs(0));
    }
  }
  const Report report = job.View({});
  ASSERT_THAT(Verdicts(report), ElementsAre("exposed_communication "));
  EXPECT_THAT(report.findings[0].summary, testing::EndsWith("perhaps waiting for rank 3"));
  EXPECT_EQ(report.findings[0].cause, RootCause::kUnknown);
  EXPECT_FALSE(report.findings[0].speedup);
}

TEST(SummariesOfDaemons, CannotBeCutInTimeUnlessTheChosenRanksHaveTheirEvents) {
  MadeJob job;
  WithSlowRank(32, 21).AddTo(job);
  SummedUp summed_up(job.session(), kRoomForAll);
  ASSERT_TRUE(summed_up.Judge().ok());
  Session session = *Session::Open(summed_up.folder());
  EXPECT_EQ(session.manifest().format_version(), 2);
  const absl::Duration from = absl::Milliseconds(200);
  EXPECT_THAT(std::string(Scan(session, {.from = from}).status().message()),
              testing::AllOf(HasSubstr("cannot cut a summary"), HasSubstr(",21")));
  EXPECT_TRUE(Scan(session, {.ranks = {{21, 21}}, .from = from}).ok());
}

TEST(SummariesOfDaemons, KeepTheFaultsOfAProcess) {
  MadeJob job;
  for (int rank = 0; rank < 2; ++rank) {
    job.AddRank(rank);
    job.Add(LineKind::kFaults, 100, 2000 + rank, "throttled", {Text(fault::kSource, "cgroup")}, 0);
  }
  SummedUp summed_up(job.session(), kRoomForAll);
  const Judged judged = *JudgeSession(summed_up.folder(), "job", Format::kJson);
  ASSERT_EQ(judged.profile->faults.sums().size(), 1);
  const auto& [kind, sum] = *judged.profile->faults.sums().begin();
  EXPECT_EQ(
      std::tuple(kind.name, kind.source, sum.amount.lasted_ps, sum.processes, sum.first_process),
      std::tuple("throttled", "cgroup", 2001'000'000, 2, "rank 0"));
}

TEST(SummariesOfDaemons, ADamagedOneIsReportedAndCostsOnlyItsHost) {
  MadeJob job;
  WithSlowRank(8, 5).AddTo(job);
  SummedUp summed_up(job.session(), kRoomForAll);
  std::string stream = summed_up.StreamOf(2);
  stream[stream.size() / 2] ^= 1;
  summed_up.Replace(2, stream);
  const Judged judged = *JudgeSession(summed_up.folder(), "job", Format::kJson);
  EXPECT_THAT(judged.report.missing,
              ElementsAre(HasSubstr("the summary of node-2 cannot be read")));
  EXPECT_EQ(judged.profile->processes[3].steps.size(), 40);
}

// A daemon is not trusted, and its checksum is its own.
TEST(SummariesOfDaemons, AnyBytesInOneGiveAReport) {
  MadeJob job;
  WithSlowRank(4, 1).AddTo(job);
  job.AddSamples(100'000, 200'000, "job.py:1:5 main;job.py:9:10 step", Blocked("futex"));
  SummedUp summed_up(job.session(), kRoomForSome);
  const FrameLocation frame = *Session::Open(summed_up.folder())->stream(3).summary;
  const std::string plain =
      *Decompress(summed_up.StreamOf(3).substr(frame.chunk_offset, frame.chunk_size));
  std::mt19937 random(1);
  int readable = 0;
  for (int round = 0; round < 300; ++round) {
    std::string changed = plain;
    for (int i = 0; i <= round % 4; ++i) {
      // The high bit stays, so that most numbers keep their length.
      char& byte = changed[random() % changed.size()];
      byte = static_cast<char>(byte ^ (random() & 0x7f));
    }
    summed_up.Replace(3, FrameOf(frame.header, *Compress(changed)));
    summed_up.Save();
    const absl::StatusOr<Judged> judged =
        JudgeSession(summed_up.folder(), "job", round % 8 == 0 ? Format::kHtml : Format::kJson);
    ASSERT_TRUE(judged.ok()) << round;
    EXPECT_EQ(judged->profile->processes[0].steps.size(), 40);
    readable += judged->report.missing.empty() ? 1 : 0;
  }
  EXPECT_GT(readable, 100);
}

}  // namespace
}  // namespace planetrace::report
