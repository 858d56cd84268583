#include "client/diagnose/explain/explain.h"

#include <functional>

#include "tests/client/diagnose/scripted_thread.h"

namespace planetrace::report {
namespace {

using testing::Contains;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr char kLoop[] = "a.py:1:3 train;";
constexpr char kInLoader[] =
    "a.py:1:2 train;site-packages/torch/utils/data/dataloader.py:1:2 next;";
constexpr char kQueueGet[] = "/lib/python3.11/queue.py:1:2 get";
constexpr int kSecondThread = 101;

// Four ranks work, and then meet. Rank 1 is the one that is explained.
struct Training {
  struct Turn {
    int rank;
    int step;
    ScriptedThread& main;
    ScriptedThread& helper;
    MadeJob& job;  // For events of the rank.
    std::mt19937& random;
  };

  std::function<void(Turn&)> work;
  int64_t step_us = 200'000;
  int64_t period_us = kCapturePeriodUs;
  unsigned seed = 1;
  bool helper_is_worker = false;
  std::function<int64_t(int step)> stall_us = [](int) { return 0; };

  std::unique_ptr<Profile> Run() const {
    const int steps = period_us == kCapturePeriodUs ? 25 : 150;
    std::mt19937 random(seed);
    MadeJob job;
    for (int rank = 0; rank < 4; ++rank) {
      job.AddRank(rank).set_role(kRankRole);
      ScriptedThread main;
      ScriptedThread helper;
      for (int step = 0; step < steps; ++step) {
        const int64_t start_us = main.now_us();
        const int64_t end_us = start_us + step_us + stall_us(step);
        job.AddStep(100 + step, start_us, end_us - start_us);
        Turn turn{rank, step, main, helper, job, random};
        work(turn);
        job.Add(LineKind::kScopes, main.now_us(), end_us - main.now_us(), "all_reduce");
        main.Do(end_us - main.now_us(), "a.py:1:9 train;site-packages/t.py:1:2 backward",
                Blocked("futex"));
        helper.Do(end_us - helper.now_us(), absl::StrCat("a.py:70:71 serve;", kQueueGet),
                  Blocked("futex"));
      }
      main.SampleInto(job, period_us, random);
      if (helper_is_worker) job.AddRank(rank).set_role(kWorkerRole);
      helper.SampleInto(job, period_us, random,
                        helper_is_worker ? MadeJob::kMainThread : kSecondThread, "uploader");
    }
    return ScanSampledAt(job, period_us);
  }

  Finding ExplainRank(int64_t lost_us_per_step) const {
    const std::unique_ptr<Profile> profile = Run();
    std::vector<int> peers = profile->jobs.at(0).members;
    const int slow = peers.at(1);
    std::erase(peers, slow);
    const auto steps = static_cast<int64_t>(profile->processes[slow].steps.size());
    Finding finding;
    ExplainSlowRank(*profile, slow, peers, static_cast<double>(steps * lost_us_per_step * 1000),
                    finding);
    EXPECT_THAT(finding.advice, EndsWith("."));
    return finding;
  }

  // A stall is on the rank that has its step's number modulo 4.
  Finding ExplainSlowSteps() const {
    const std::unique_ptr<Profile> profile = Run();
    std::vector<Stall> stalls;
    for (int step = 0; step < 25; ++step) {
      const int process = profile->jobs.at(0).members.at(step % 4);
      if (stall_us(step) == 0) continue;
      stalls.push_back(
          {profile->processes[process].steps.at(step), process, stall_us(step) * 1'000'000});
    }
    Finding finding;
    ExplainStalls(*profile, stalls, finding);
    EXPECT_THAT(finding.advice, EndsWith("."));
    return finding;
  }
};
using Turn = Training::Turn;

void Forward(Turn& turn, int64_t us = 40'000) {
  turn.main.Do(us, "a.py:1:4 train;a.py:20:21 forward");
}

class AtEitherRate : public testing::TestWithParam<int64_t> {};
INSTANTIATE_TEST_SUITE_P(Explain, AtEitherRate,
                         testing::Values(kCapturePeriodUs, kHistoryPeriodUs));

TEST_P(AtEitherRate, TheStateOfThePlantedFunctionGivesTheCause) {
  const std::tuple<const char*, Sample, RootCause, const char*> cases[] = {
      {"libz.so deflate;libc.so.6 memcpy", {}, RootCause::kCode, "running deflate (libz.so)"},
      {"", Blocked("clock_nanosleep"), RootCause::kCode, "blocked in clock_nanosleep"},
      {"site-packages/t.py:5:6 save", Blocked("fsync"), RootCause::kIo, "in t.py:5 save"},
      {"/lib/python3.11/ssl.py:1:2 read", Blocked("read"), RootCause::kNetwork, "in read"},
      {"", Blocked(""), RootCause::kMemory, "waiting for memory"},
      {"libcudart.so cudaFree", {}, RootCause::kMemory, "at line 12"}};
  unsigned seed = 0;
  for (const auto& entry : cases) {
    const auto work = [&](Turn& turn) {
      turn.main.Do(turn.rank == 1 ? 110'000 : 10'000,
                   absl::StrCat(kLoop, "a.py:10:12 planted;", std::get<0>(entry)),
                   std::get<1>(entry));
      Forward(turn);
    };
    const Finding finding =
        Training{.work = work, .period_us = GetParam(), .seed = ++seed}.ExplainRank(100'000);
    EXPECT_EQ(finding.cause, std::get<2>(entry)) << seed;
    EXPECT_EQ(finding.summary, ", in a.py:10 planted") << seed;
    EXPECT_THAT(finding.evidence,
                Contains(AllOf(HasSubstr("at line 12"), HasSubstr(std::get<3>(entry)))));
  }
}

// The ranks run the same code, and rank 1 has the most crowded core. Its sleeps stretch too.
TEST_P(AtEitherRate, ACrowdedMachineNeverGetsAFunctionBlamed) {
  int contended = 0;
  constexpr int kJobs = 25;
  for (unsigned seed = 0; seed < kJobs; ++seed) {
    const auto work = [](Turn& turn) {
      const auto wait_us = [&] {
        return static_cast<int64_t>(turn.random() % (turn.rank == 1 ? 40'000 : 8000));
      };
      for (const char* function : {"a.py:10:11 load", "a.py:20:21 forward", "a.py:30:31 log"}) {
        const std::string stack = absl::StrCat(kLoop, function);
        turn.main.Do(turn.rank == 1 ? 11'000 : 10'000, stack);
        turn.main.Do(turn.rank == 1 ? 11'000 : 10'000, stack, Blocked("clock_nanosleep"));
        turn.main.Do(wait_us(), stack, kWithoutCore);
      }
    };
    const Finding finding =
        Training{.work = work, .period_us = GetParam(), .seed = seed}.ExplainRank(54'000);
    EXPECT_THAT(finding.causes, IsEmpty()) << seed;
    contended += finding.cause == RootCause::kCpuContention ? 1 : 0;
  }
  EXPECT_EQ(contended, kJobs);
}

TEST_P(AtEitherRate, ExtraWorkIsChargedWithItsWaitsForACore) {
  const auto work = [](Turn& turn) {
    turn.main.Do(turn.rank == 1 ? 40'000 : 0, absl::StrCat(kLoop, "a.py:10:11 augment"));
    turn.main.Do(turn.rank == 1 ? 80'000 : 0, absl::StrCat(kLoop, "a.py:10:11 augment"),
                 kWithoutCore);
    Forward(turn);
  };
  EXPECT_EQ((Training{.work = work, .period_us = GetParam()}.ExplainRank(120'000).summary),
            ", in a.py:10 augment");
}

TEST_P(AtEitherRate, NothingIsNamedIfAllIsSlowerAlike) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    const auto work = [&](Turn& turn) {
      const int64_t pace = turn.rank == 1 ? 2 : 1;
      Forward(turn, pace * (40'000 + 2000 * seed));
      turn.main.Do(pace * 30'000, absl::StrCat(kLoop, "a.py:30:31 update"));
    };
    const Finding finding =
        Training{.work = work, .period_us = GetParam(), .seed = seed}.ExplainRank(70'000 +
                                                                                  2000 * seed);
    EXPECT_EQ(finding.cause, RootCause::kUnknown) << seed;
    EXPECT_THAT(finding.causes, IsEmpty()) << seed;
  }
}

TEST_P(AtEitherRate, AWaitForAnotherGroupIsNoCause) {
  for (const Sample& state : {Blocked("futex"), Blocked("poll")}) {
    const auto work = [&](Turn& turn) {
      Forward(turn);
      const int64_t us = turn.rank == 1 ? 120'000 : 1000;
      turn.job.Add(LineKind::kScopes, turn.main.now_us(), us, "all_gather");
      turn.main.Do(us, absl::StrCat(kLoop, "a.py:10:11 gather_shards"), state);
    };
    const Finding finding = Training{.work = work, .period_us = GetParam()}.ExplainRank(120'000);
    EXPECT_EQ(finding.cause, RootCause::kUnknown);
    EXPECT_THAT(finding.causes, IsEmpty());
  }
}

TEST_P(AtEitherRate, NamesTheThreadThatHoldsTheGil) {
  const auto work = [](Turn& turn) {
    Forward(turn);
    if (turn.rank != 1) return;
    turn.main.Do(120'000, kLoop,
                 {.activity = ThreadActivity::kWaitingForGil, .gil_holder = kSecondThread});
    turn.helper.Do(200'000, "a.py:70:72 serve;a.py:80:81 summarise");
  };
  const Finding finding = Training{.work = work, .period_us = GetParam()}.ExplainRank(120'000);
  EXPECT_EQ(finding.cause, RootCause::kGil);
  EXPECT_THAT(finding.summary, EndsWith("a.py:80 summarise"));
  EXPECT_THAT(finding.evidence, Contains(HasSubstr("the thread uploader")));
}

TEST_P(AtEitherRate, FollowsAWaitToTheWorkerOrThreadThatHasTheWork) {
  for (const bool is_worker : {false, true}) {
    for (const bool has_core : {false, true}) {
      const auto work = [&](Turn& turn) {
        const int64_t us = turn.rank == 1 ? 125'000 : 5000;
        turn.main.Do(us, absl::StrCat(is_worker ? kInLoader : kLoop, kQueueGet), Blocked("futex"));
        turn.helper.Do(5000, "a.py:70:72 serve;a.py:80:81 read_shard");
        turn.helper.Do(us - 5000, "a.py:70:72 serve;a.py:80:81 read_shard",
                       has_core ? Blocked("pread64") : kWithoutCore);
        Forward(turn);
      };
      const Finding finding =
          Training{.work = work, .period_us = GetParam(), .helper_is_worker = is_worker}
              .ExplainRank(120'000);
      EXPECT_EQ(finding.cause, !has_core   ? RootCause::kCpuContention
                               : is_worker ? RootCause::kLoader
                                           : RootCause::kIo);
      EXPECT_EQ(finding.summary, has_core ? ", in a.py:80 read_shard" : ", for lack of a core");
    }
  }
}

TEST_P(AtEitherRate, ASlowFirstStepIsNoCause) {
  MadeJob job;
  std::mt19937 random(1);
  for (int rank = 0; rank < 2; ++rank) {
    job.AddRank(rank);
    ScriptedThread main;
    main.Do(5'000'000, rank == 1 ? "a.py:1:2 train;a.py:5:6 warm_up" : "a.py:1:9 train");
    job.AddStep(0, 0, main.now_us());
    for (int step = 1; step < 100; ++step) {
      job.AddStep(step, main.now_us(), rank == 1 ? 50'000 : 10'000);
      main.Do(10'000, "a.py:1:3 train");
      main.Do(rank == 1 ? 40'000 : 0, "a.py:1:4 train;a.py:8:9 planted");
    }
    main.SampleInto(job, GetParam(), random);
  }
  Finding finding;
  ExplainSlowRank(*ScanSampledAt(job, GetParam()), 1, {0}, 4e9, finding);
  EXPECT_EQ(finding.summary, ", in a.py:8 planted");
}

TEST_P(AtEitherRate, AStallIsComparedWithTheOtherSteps) {
  for (const int stalls : {1, 3}) {
    const auto stall_us = [&](int step) {
      return step % 5 == 2 && step / 5 < stalls ? 1'000'000 : 0;
    };
    const auto work = [&](Turn& turn) {
      Forward(turn, 180'000);
      if (turn.step % 4 != turn.rank) return;
      turn.main.Do(stall_us(turn.step), absl::StrCat(kLoop, "a.py:40:42 save"), Blocked("write"));
    };
    const Finding finding =
        Training{.work = work, .period_us = GetParam(), .stall_us = stall_us}.ExplainSlowSteps();
    EXPECT_EQ(finding.cause, RootCause::kIo);
    EXPECT_EQ(finding.summary, ", in a.py:40 save");
    EXPECT_NEAR(finding.causes.at(0).own_ns, stalls * 1e9, stalls * 0.2e9);
  }
}

TEST_P(AtEitherRate, PausesAndWaitsForACoreExplainStallsBeforeFunctionsDo) {
  const std::pair<absl::string_view, RootCause> cases[] = {{kGarbageCollection, RootCause::kGc},
                                                           {kCompilation, RootCause::kCompile},
                                                           {"", RootCause::kCpuContention}};
  for (const auto& entry : cases) {
    const auto stall_us = [](int step) { return step % 7 == 3 ? 400'000 : 0; };
    const auto work = [&](Turn& turn) {
      Forward(turn);
      const int64_t us = turn.step % 4 == turn.rank ? stall_us(turn.step) : 0;
      if (us > 0 && !entry.first.empty())
        turn.job.Add(LineKind::kPauses, turn.main.now_us(), us, std::string(entry.first));
      turn.main.Do(us, absl::StrCat(kLoop, "a.py:40:42 collate"),
                   entry.first.empty() ? kWithoutCore : Sample());
    };
    const Finding finding =
        Training{.work = work, .period_us = GetParam(), .stall_us = stall_us}.ExplainSlowSteps();
    EXPECT_EQ(finding.cause, entry.second);
    EXPECT_THAT(finding.summary, Not(HasSubstr("collate")));
  }
}

TEST(Explain, AStallWithNoSamplesIsExplainedByItsLongCallButNotByAWait) {
  for (const bool is_wait : {false, true}) {
    MadeJob job;
    job.AddRank(0);
    int64_t now_us = 0;
    for (int step = 0; step < 20; ++step) {
      const int64_t extra_us = step == 12 ? 900'000 : 0;
      job.AddStep(100 + step, now_us, 100'000 + extra_us);
      job.Add(LineKind::kPython, now_us, 99'000, "a.py:20 forward");
      if (step == 12) {
        job.Add(LineKind::kPython, now_us + 99'000, extra_us, "a.py:40 save");
        job.Add(LineKind::kPython, now_us + 99'500, extra_us - 1000,
                is_wait ? "site-packages/torch/distributed/distributed_c10d.py:9 barrier"
                        : "<built-in> write");
      }
      now_us += 100'000 + extra_us;
    }
    const std::unique_ptr<Profile> profile = *job.TryScan();
    const Stall stall{profile->processes[0].steps.at(12), 0, 900'000'000'000};
    Finding finding;
    ExplainStalls(*profile, {&stall, 1}, finding);
    EXPECT_EQ(finding.summary, is_wait ? "" : ", in a.py:40 save");
  }
}

TEST(Explain, TheSameKernelsSlowerAreTheGpuAndMoreOfThemAreCode) {
  for (const bool runs_more : {false, true}) {
    MadeJob job;
    for (int rank = 0; rank < 3; ++rank) {
      job.AddRank(rank);
      for (int step = 0; step < 20; ++step) {
        job.AddStep(100 + step, 1000 * step, 1000);
        job.Add(LineKind::kStream, 1000 * step, rank == 1 && !runs_more ? 800 : 400, "gemm");
        if (rank == 1 && runs_more) job.Add(LineKind::kStream, 1000 * step + 400, 400, "gemm");
      }
      if (rank == 1) {
        job.Add(LineKind::kFaults, 0, 20'000, "GPU throttled",
                {Text("source", "GPU 1"), Text("reason", "temperature")});
      }
    }
    Finding finding;
    ExplainSlowRank(**job.TryScan(), 1, {0, 2}, 20 * 400e3, finding);
    EXPECT_EQ(finding.cause, runs_more ? RootCause::kCode : RootCause::kGpu);
    EXPECT_EQ(finding.summary, ", in gemm");
    EXPECT_EQ(testing::Value(finding.evidence,
                             Contains(HasSubstr("GPU 1 shows GPU throttled (temperature)"))),
              !runs_more);
  }
}

}  // namespace
}  // namespace planetrace::report
