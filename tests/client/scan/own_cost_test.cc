#include "proto/scan/own_cost.h"

#include <numeric>
#include <random>

#include "client/scan/own_cost_stretch.h"
#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using enum LineKind;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr int64_t kCostNs = 1000;
constexpr int64_t kCostMs = 1'000'000'000;

// A process whose steps follow each other, and whose events go straight to a meter. Calls that are
// 160 ns apart are priced at 200 ns.
class MeteredProcess {
 public:
  explicit MeteredProcess(int rank, const char* role = kRankRole)
      : process_{.rank = rank, .role = role, .label = absl::StrCat("rank ", rank)} {
    process_.seen = {0, 0};
  }

  // The next stretch of time, which begins with that many events.
  void Run(int64_t ms, int64_t events, int64_t gap_ns = 160, LineKind kind = kPython,
           bool drives_job = true) {
    for (int64_t i = 0; i < events; ++i) {
      meter_.Add(kind, drives_job, process_.seen.end_ps + i * gap_ns * kCostNs);
    }
    record.set_events(record.events() + events);
    process_.seen.end_ps += ms * kCostMs;
  }
  // Makes a step of all that has run since the last one.
  Step& EndStep(int64_t loading_ms = 0, int64_t collective_ms = 0) {
    Step step;
    step.start_ps = process_.steps.empty() ? 0 : process_.steps.back().end_ps;
    step.end_ps = process_.seen.end_ps;
    step.number = std::ssize(process_.steps);
    step.parts.loading_ps = loading_ms * kCostMs;
    step.collective_ps = collective_ms * kCostMs;
    process_.in_training.wall_ps = step.end_ps;
    process_.in_training.loader_ps += step.parts.loading_ps;
    return process_.steps.emplace_back(step);
  }
  // Each is 100 ms long.
  void RunSteps(int count, int64_t events, int64_t gap_ns = 160, LineKind kind = kPython) {
    for (int i = 0; i < count; ++i) {
      Run(100, events, gap_ns, kind);
      EndStep();
    }
  }
  void AddSamples(Interval ms, ThreadActivity activity, StackId stack = kNoStack) {
    if (process_.threads.empty()) process_.threads.push_back({.drives_job = true});
    process_.threads[0].rows.push_back(
        {{ms.start_ps * kCostMs, ms.end_ps * kCostMs}, {stack, activity}});
  }
  ProcessProfile* operator->() { return &process_; }

  void JoinJob(Profile& profile) {
    meter_.Finish(record, process_);
    profile.hosts.resize(1);
    profile.jobs.resize(1);
    profile.window.end_ps = std::max(profile.window.end_ps, process_.seen.end_ps);
    profile.jobs[0].processes.push_back(static_cast<int>(profile.processes.size()));
    profile.processes.push_back(process_);
  }

  v1::Process record;

 private:
  OwnCostMeter meter_;
  ProcessProfile process_;
};

class OwnCostTest : public testing::Test {
 protected:
  // The cost of each step of the first, in milliseconds.
  template <typename... Processes>
  std::vector<double> Settle(Processes&... processes) {
    (processes.JoinJob(profile_), ...);
    SettleOwnCost(profile_);
    std::vector<double> ms;
    for (const int64_t ps : profile_.processes[0].own_cost.step_ps) ms.push_back(ToNs(ps) / 1e6);
    return ms;
  }
  double LoadingMs() const { return ToNs(profile_.processes[0].own_cost.loading_ps) / 1e6; }
  StackId Push(StackId caller, FrameKind kind, const char* file) {
    return profile_.samples.Push(caller, {kind, "f", file}, profile_.names);
  }

  Profile profile_;
};

auto AboutMs(double ms) { return testing::DoubleNear(ms, 0.03 * ms + 0.01); }
auto AllAboutMs(double ms) { return testing::AllOf(testing::Not(IsEmpty()), Each(AboutMs(ms))); }

TEST_F(OwnCostTest, EachStepPaysForItsOwnCalls) {
  MeteredProcess rank(0);
  for (const int64_t calls : {10'000, 0, 50'000}) rank.RunSteps(1, calls);
  EXPECT_THAT(Settle(rank), ElementsAre(AboutMs(2), AboutMs(0), AboutMs(10)));
  EXPECT_THAT(profile_.notes, ElementsAre(testing::MatchesRegex(
                                  "--python stretched the steps by about (3.9|4.0). ms \\(4%\\). "
                                  "That cost is taken out of the findings.")));
}

TEST_F(OwnCostTest, ASlowerMachineHasAHigherPrice) {
  MeteredProcess rank(0);
  rank.RunSteps(2, 10'000, /*gap_ns=*/320);
  EXPECT_THAT(Settle(rank), AllAboutMs(4));
}

TEST_F(OwnCostTest, WorkBetweenCallsIsNotOursAndASmallCostGetsNoNote) {
  MeteredProcess rank(0);
  rank.RunSteps(2, 2000, /*gap_ns=*/50'000);
  EXPECT_THAT(Settle(rank), AllAboutMs(1));
  EXPECT_THAT(profile_.notes, IsEmpty());
}

TEST_F(OwnCostTest, AFewCallsCostNothing) {
  MeteredProcess rank(0);
  rank.RunSteps(5, 20);
  EXPECT_THAT(Settle(rank), IsEmpty());
}

TEST_F(OwnCostTest, OtherToolsEventsAreNotPriced) {
  MeteredProcess rank(0);
  rank->is_imported = true;
  rank.RunSteps(2, 50'000);
  EXPECT_THAT(Settle(rank), IsEmpty());
  EXPECT_THAT(profile_.notes, ElementsAre(HasSubstr("the findings include that cost")));
}

TEST_F(OwnCostTest, DroppedEventsGoToTheStepsThatLackThem) {
  MeteredProcess rank(0);
  for (const int64_t calls : {50'000, 0, 10'000, 50'000}) rank.RunSteps(1, calls);
  rank.record.set_dropped(70'000);
  EXPECT_THAT(Settle(rank), ElementsAre(AboutMs(10), AboutMs(8), AboutMs(8), AboutMs(10)));
}

TEST_F(OwnCostTest, CallsThatMakeABatchCountAsLoading) {
  MeteredProcess rank(0);
  rank.Run(5, 10'000);
  rank.Run(0, 1, 0, kPhases);
  rank.Run(30, 50'000);
  rank.Run(65, 20'000);
  rank.EndStep(/*loading_ms=*/30);
  EXPECT_THAT(Settle(rank), AllAboutMs(16));
  EXPECT_THAT(LoadingMs(), AboutMs(10));
}

TEST_F(OwnCostTest, AWaitForASlowedWorkerIsOursAsFarAsItWasSlowed) {
  for (const auto& [wait_ms, own_ms] : {std::pair{20, 20}, {80, 40}}) {
    profile_.processes.clear();
    profile_.jobs.clear();
    MeteredProcess rank(1);
    MeteredProcess worker(1, kWorkerRole);
    MeteredProcess idle_worker(1, kWorkerRole);
    MeteredProcess peer(0);
    for (int i = 0; i < 2; ++i) {
      rank.Run(100, 1);
      rank.EndStep(wait_ms);
      peer.Run(100, 1);
      peer.EndStep(/*loading_ms=*/5, /*collective_ms=*/wait_ms);
      worker.Run(100, 200'000);
      idle_worker.Run(100, 5);
    }
    EXPECT_THAT(Settle(rank, worker, idle_worker, peer), AllAboutMs(own_ms));
    EXPECT_THAT(LoadingMs(), AboutMs(2 * own_ms));
    EXPECT_THAT(profile_.processes[3].own_cost.step_ps, IsEmpty());
    EXPECT_THAT(profile_.notes.back(), HasSubstr("%), most on rank 1. "));
  }
}

TEST_F(OwnCostTest, WaitsBetweenMarkedStepsCountToo) {
  MeteredProcess rank(0);
  MeteredProcess worker(0, kWorkerRole);
  rank.Run(70, 1);
  rank.EndStep();
  for (int i = 0; i < 2; ++i) {
    rank.Run(100, 1);
    rank.EndStep();
  }
  for (Step& step : std::span(rank->steps).subspan(1)) step.start_ps += 30 * kCostMs;
  rank->in_training.loader_ps = 60 * kCostMs;
  worker.Run(270, 600'000);
  EXPECT_THAT(Settle(rank, worker), ElementsAre(AboutMs(0), AboutMs(30), AboutMs(30)));
  EXPECT_THAT(LoadingMs(), AboutMs(60));
}

TEST_F(OwnCostTest, AStepThatTheWindowCutsHasItsShareOfLoading) {
  MeteredProcess rank(0);
  MeteredProcess worker(0, kWorkerRole);
  rank.Run(100, 1);
  rank.EndStep(/*loading_ms=*/80);
  rank->in_training = {.wall_ps = 150 * kCostMs, .loader_ps = 130 * kCostMs};
  worker.Run(150, 300'000);
  EXPECT_THAT(Settle(rank, worker), AllAboutMs(40));
  EXPECT_THAT(LoadingMs(), AboutMs(65));
}

TEST_F(OwnCostTest, ARankThatWaitsAnywayStretchesNoStep) {
  MeteredProcess rank(0);
  MeteredProcess straggler(1);
  rank.Run(100, 50'000);
  rank.EndStep(0, /*collective_ms=*/50);
  straggler.RunSteps(1, 10);
  EXPECT_THAT(Settle(rank, straggler), AllAboutMs(10));
  EXPECT_THAT(profile_.notes, IsEmpty());
}

TEST_F(OwnCostTest, AnotherThreadsCallsCountWhileTheStepWaitsForTheGil) {
  MeteredProcess rank(0);
  rank.Run(100, 200'000, 160, kPython, /*drives_job=*/false);
  rank.EndStep();
  rank.AddSamples({0, 15}, ThreadActivity::kWaitingForGil);
  rank.AddSamples({15, 100}, ThreadActivity::kBlocked);
  EXPECT_THAT(Settle(rank), AllAboutMs(15));
}

TEST_F(OwnCostTest, OurCpuTimeWaitsForACoreLikeTheJobs) {
  MeteredProcess rank(0);
  rank.RunSteps(50, 10'000);
  rank.AddSamples({0, 2500}, ThreadActivity::kRunning);
  rank.AddSamples({2500, 5000}, ThreadActivity::kWaitingForCore);
  EXPECT_THAT(Settle(rank), AllAboutMs(4));
}

TEST_F(OwnCostTest, Python311IsSlowerWithoutCallsToo) {
  struct Case {
    const char* file;
    bool shows_native_code;
    double ms;
  };
  for (const Case& one :
       {Case{"/lib/python3.11/a.py", true, 2 + 0.35 * 48}, Case{"/lib/python3.12/a.py", true, 2},
        Case{"/lib/python3.11/a.py", false, 2}}) {
    profile_.processes.clear();
    profile_.jobs.clear();
    const StackId python = Push(kNoStack, FrameKind::kPython, one.file);
    MeteredProcess rank(0);
    rank.RunSteps(1, 10'000);
    rank.AddSamples({0, 50}, ThreadActivity::kRunning, python);
    rank.AddSamples({50, 100}, ThreadActivity::kRunning,
                    one.shows_native_code ? Push(python, FrameKind::kNative, "libz.so") : python);
    EXPECT_THAT(Settle(rank), AllAboutMs(one.ms)) << one.file;
  }
}

TEST_F(OwnCostTest, ABusyGpuHidesIt) {
  MeteredProcess rank(0);
  rank.RunSteps(2, 20'000, /*gap_ns=*/1000, kTorch);
  rank->in_training = {.wall_ps = 200 * kCostMs, .gpus = {{.compute_ps = 194 * kCostMs}}};
  EXPECT_THAT(Settle(rank), AllAboutMs(3));
  EXPECT_THAT(profile_.notes, ElementsAre(testing::StartsWith("--torch stretched")));
}

TEST_F(OwnCostTest, StepsFromTheHistoryGiveTheTrueStretch) {
  // The calls alone would make it 10 ms. A stretch of 60 ms is more than they can explain.
  for (const auto& [before_ms, own_ms] : {std::pair{96, 4}, {82, 18}, {40, 30}}) {
    profile_.processes.clear();
    profile_.jobs.clear();
    MeteredProcess rank(0);
    for (int i = 0; i < 10; ++i) {
      rank.Run(before_ms, 0);
      rank->history_until_ps = rank.EndStep().end_ps;
    }
    rank.RunSteps(5, 50'000);
    const std::vector<double> ms = Settle(rank);
    ASSERT_EQ(ms.size(), 15);
    EXPECT_THAT(std::vector(ms.begin(), ms.begin() + 10), Each(0));
    EXPECT_THAT(std::vector(ms.begin() + 10, ms.end()), AllAboutMs(own_ms));
  }
}

TEST_F(OwnCostTest, AJobWithoutStepsIsToldItsShare) {
  MeteredProcess server(0);
  server.Run(100, 150'000, 160, kPython, /*drives_job=*/false);
  Settle(server);
  EXPECT_THAT(profile_.notes, ElementsAre("--python cost rank 0 about 30% of its time, which the "
                                          "figures include."));
}

TEST(OwnCostInASession, CallsAndOperatorsReachTheReport) {
  MadeJob job;
  job.AddRank(0);
  for (int64_t step = 0; step < 3; ++step) {
    job.AddStep(step, step * 10'000, 10'000);
    for (int64_t us = 0; us < 1000; ++us) {
      job.Add(kPython, step * 10'000 + us, 1, "job.py:1 f");
      job.Add(kTorch, step * 10'000 + us, 1, "aten::neg");
    }
  }
  EXPECT_THAT(job.View({"summary"}).notes,
              testing::Contains(HasSubstr("--python and --torch stretched the steps by about 1.")));
}

TEST(OwnCostProperty, NeverExceedsTheWorkOrTheLoading) {
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
    Profile profile;
    for (int i = 0; i < 3; ++i) {
      MeteredProcess process(i / 2, i == 1 ? kWorkerRole : kRankRole);
      for (int64_t steps = below(16); steps > 0; --steps) {
        const int64_t ms = 1 + below(3);
        const bool is_history = i != 1 && process.record.events() == 0 && below(8) != 0;
        process.Run(ms, is_history ? 0 : below(1000), 1 + below(1000),
                    below(2) == 0 ? kPython : kTorch, below(4) != 0);
        if (i != 1) process.EndStep(below(ms + 1), below(ms + 1));
        if (is_history) process->history_until_ps = process->seen.end_ps;
      }
      process.AddSamples({0, below(50)}, static_cast<ThreadActivity>(below(4)));
      process.record.set_dropped(below(3) == 0 ? UINT64_MAX >> below(64) : 0);
      process.JoinJob(profile);
    }
    SettleOwnCost(profile);
    for (const ProcessProfile& process : profile.processes) {
      const OwnCost& cost = process.own_cost;
      ASSERT_THAT(cost.step_ps.size(), testing::AnyOf(0, process.steps.size())) << seed;
      int64_t loading_ps = 0;
      for (size_t i = 0; i < cost.step_ps.size(); ++i) {
        const Step& step = process.steps[i];
        EXPECT_GE(cost.step_ps[i], 0) << seed;
        EXPECT_LE(cost.step_ps[i], step.end_ps <= process.history_until_ps ? 0 : step.work_ps())
            << seed;
        loading_ps += step.parts.loading_ps;
      }
      const double all_ps = std::accumulate(cost.step_ps.begin(), cost.step_ps.end(), 0.0);
      EXPECT_GE(cost.loading_ps, 0) << seed;
      EXPECT_LE(cost.loading_ps, loading_ps) << seed;
      EXPECT_LE(static_cast<double>(cost.loading_ps), all_ps + 1) << seed;
    }
  }
}

TEST(OwnCostProperty, ATallyCountsAnyStretchToWithinItsStride) {
  std::mt19937_64 random(1);
  for (const size_t count : {size_t{1}, size_t{1000}, 5 * EventTally::kMaxMarks}) {
    EventTally tally;
    std::vector<int64_t> starts;
    starts.reserve(count);
    for (int64_t ps = 0; starts.size() < count; tally.Add(starts.emplace_back(ps))) {
      ps += static_cast<int64_t>(random() % (random() % 100 == 0 ? 100'000 : 10));
    }
    const auto before = [&](int64_t ps) {
      return static_cast<double>(std::lower_bound(starts.begin(), starts.end(), ps) -
                                 starts.begin());
    };
    for (int i = 0; i < 1000; ++i) {
      const auto from = static_cast<int64_t>(random() % (starts.back() + 2));
      const auto to = from + static_cast<int64_t>(random() % (starts.back() + 2));
      EXPECT_NEAR(tally.CountIn({from, to}), before(to) - before(from),
                  count <= EventTally::kMaxMarks ? 0 : 16);
    }
  }
}

}  // namespace
}  // namespace planetrace::report
