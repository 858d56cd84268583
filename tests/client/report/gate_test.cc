// --fail-if-slower: its statistics on made-up step times, and its verdicts on made-up jobs.
#include "client/report/gate.h"

#include <random>

#include "tests/client/made_job.h"

namespace planetrace::report {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::StartsWith;

struct StepNoise {
  const char* name;
  double spread = 0;       // Of the logarithm of a step's time.
  double correlation = 0;  // Between one step and the next.
  double stall_chance = 0;
  int period = 0;  // Every so many steps, one takes three times as long.
};

constexpr StepNoise kStepNoises[] = {
    {.name = "quiet", .spread = 0.01},
    {.name = "noisy", .spread = 0.3},
    {.name = "autocorrelated", .spread = 0.1, .correlation = 0.8},
    {.name = "heavy-tailed", .spread = 0.03, .stall_chance = 0.03},
    {.name = "periodic", .spread = 0.02, .period = 7},
    {.name = "all at once", .spread = 0.1, .correlation = 0.6, .stall_chance = 0.02, .period = 10},
};

std::vector<double> MakeStepTimes(const StepNoise& noise, int count, double factor,
                                  std::mt19937& random) {
  std::normal_distribution<double> normal;
  std::uniform_real_distribution<double> uniform(1e-9, 1);
  std::vector<double> steps(count);
  double level = normal(random);
  auto number = random() % 1000;
  for (double& ns : steps) {
    level =
        noise.correlation * level + std::sqrt(1 - std::pow(noise.correlation, 2)) * normal(random);
    ns = 1e8 * factor * std::exp(noise.spread * level);
    if (noise.period > 0 && ++number % noise.period == 0) ns *= 3;
    // Pareto's distribution, with no finite variance.
    if (uniform(random) < noise.stall_chance) ns += 1e8 / std::pow(uniform(random), 1 / 1.5);
  }
  return steps;
}

Gate GateOfSteps(std::vector<double> before, std::vector<double> now, double limit = 0.05) {
  return JudgeGate({{{.name = "old", .step_ns = std::move(before)}}},
                   {{{.name = "new", .step_ns = std::move(now)}}}, limit);
}

double ShareOfVerdict(GateVerdict verdict, const StepNoise& noise, int steps_before, int steps,
                      double factor) {
  constexpr int kTrials = 500;
  std::mt19937 random(steps_before * 1000 + steps);
  int count = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::vector<double> before = MakeStepTimes(noise, steps_before, 1, random);
    const Gate gate = GateOfSteps(std::move(before), MakeStepTimes(noise, steps, factor, random));
    count += gate.verdict == verdict ? 1 : 0;
  }
  return static_cast<double>(count) / kTrials;
}

TEST(Gate, SeldomFailsTwoRunsOfOneJob) {
  for (const StepNoise& noise : kStepNoises) {
    for (const auto& [before, now] :
         {std::pair{5, 5}, {12, 17}, {30, 30}, {100, 100}, {10, 300}, {300, 10}, {500, 400}}) {
      // A run that is no longer than the noise's memory cannot show how far that noise goes.
      const int steps = std::min(before, now);
      const double allowed = noise.correlation == 0 || steps > 30 ? 0.03 : steps < 30 ? 0.15 : 0.05;
      EXPECT_LE(ShareOfVerdict(GateVerdict::kSlower, noise, before, now, 1), allowed)
          << noise.name << " " << before << " " << now;
    }
  }
}

TEST(Gate, FindsASlowdownInAnyNoise) {
  for (const StepNoise& noise : kStepNoises) {
    EXPECT_GE(ShareOfVerdict(GateVerdict::kSlower, noise, 500, 500, 1.2), 0.9) << noise.name;
    EXPECT_GE(ShareOfVerdict(GateVerdict::kSlower, noise, 100, 100, 1.5), 0.9) << noise.name;
  }
  EXPECT_GE(ShareOfVerdict(GateVerdict::kSlower, kStepNoises[0], 5, 5, 1.1), 0.9);
  EXPECT_GE(ShareOfVerdict(GateVerdict::kSlower, kStepNoises[0], 30, 30, 1.06), 0.99);
  EXPECT_GE(ShareOfVerdict(GateVerdict::kPassed, kStepNoises[0], 30, 30, 1.04), 0.99);
}

TEST(Gate, SeldomCallsASlowdownPassedHoweverFewTheSteps) {
  for (const StepNoise& noise : kStepNoises) {
    for (const int steps : {5, 10, 30, 100}) {
      EXPECT_LE(ShareOfVerdict(GateVerdict::kPassed, noise, steps, steps, 1.2), 0.06)
          << noise.name << " " << steps;
    }
  }
}

TEST(Gate, TellsLastingChangesFromLoneStallsAndWarmUp) {
  std::mt19937 random(1);
  const auto changed = [&](auto&& factor_of_step) {
    std::vector<double> steps = MakeStepTimes(kStepNoises[0], 100, 1, random);
    for (int i = 0; i < std::ssize(steps); ++i) steps[i] *= factor_of_step(i);
    return steps;
  };
  const std::vector<double> usual = changed([](int) { return 1; });
  const std::vector<double> stalled = changed([](int i) { return i == 40 ? 50 : 1; });
  const auto verdict = [&](auto&& factor) { return GateOfSteps(usual, changed(factor)).verdict; };
  EXPECT_EQ(verdict([](int i) { return i >= 50 ? 2 : 1; }), GateVerdict::kSlower);
  EXPECT_EQ(verdict([](int i) { return 1 + i / 200.0; }), GateVerdict::kSlower);
  EXPECT_EQ(verdict([](int i) { return i % 10 == 0 ? 2 : 1; }), GateVerdict::kSlower);
  EXPECT_EQ(verdict([](int i) { return i < 3 ? 2 : 1; }), GateVerdict::kPassed);
  EXPECT_THAT(GateOfSteps(usual, stalled).summary, HasSubstr("a few slow ones"));
  EXPECT_EQ(GateOfSteps(stalled, changed([](int) { return 1.1; })).verdict, GateVerdict::kSlower);
}

TEST(Gate, ReadsItsLimit) {
  for (const char* text : {"5%", "5", " 5.0 % ", "+5%"}) EXPECT_EQ(*ParseGateLimit(text), 0.05);
  EXPECT_EQ(*ParseGateLimit("2.5 %"), 0.025);
  EXPECT_EQ(*ParseGateLimit(".5%"), 0.005);
  EXPECT_EQ(*ParseGateLimit("0"), 0);
  for (const char* text : {"", "%", "-5%", "5%%", "nan", "inf", "1e3", "5ms", "1.05x", "2,5"}) {
    EXPECT_THAT(ParseGateLimit(text).status().ToString(), HasSubstr("is not a percentage"));
  }
  EXPECT_THAT(ParseGateLimit("0.05").status().ToString(), HasSubstr("write 5% or 0.05%"));
}

struct GatedJob {
  std::string name = "job";
  int steps = 20;
  int64_t load_us = 1000;  // On rank 1. Rank 0 waits for it.
  int64_t first_step_us = 0;
  int64_t between_us = 0;
  int line = 7;
};

Gate GateOfJobs(const std::vector<GatedJob>& before, const std::vector<GatedJob>& now) {
  MadeJob runs[2];
  for (int side = 0; side < 2; ++side) {
    for (const GatedJob& job : side == 0 ? before : now) {
      for (int rank = 0; rank < 2; ++rank) {
        MadeJob& run = runs[side];
        run.AddRank(rank).set_job(job.name);
        int64_t at = 0;
        for (int step = 0; step < job.steps; ++step) {
          const int64_t us = 9000 + job.load_us + (step == 0 ? job.first_step_us : 0);
          const int64_t load_us = rank == 1 ? job.load_us : 1000;
          run.AddStep(step, at, us);
          run.Add(LineKind::kPhases, at, load_us, std::string(kLoadingPhase));
          run.Add(LineKind::kStream, at + job.load_us, 5000, "gemm");
          run.AddSamples(at, load_us,
                         absl::StrCat("job.py:1:2 main;data.py:", job.line, ":30 read"));
          run.AddSamples(at + load_us, us - load_us, "job.py:1:3 main");
          at += us + job.between_us;
        }
      }
    }
  }
  return *runs[1].View({.view = "kernels", .gate_limit = 0.05}, {}, &runs[0]).gate;
}

TEST(Gate, NamesWhatGrewOnOneRankThoughItsLineMoved) {
  const Gate gate = GateOfJobs({{}}, {{.name = "other", .steps = 30, .load_us = 3000, .line = 9}});
  EXPECT_THAT(gate.summary, StartsWith("Slower: steps take 20.0% more time, 10 ms to 12 ms"));
  EXPECT_THAT(gate.Lines(), Contains("+2 ms a step in the code read (data.py): 1 ms to 3 ms."));
  EXPECT_THAT(gate.Lines(), Contains("+1 ms a step in the part loading: 1 ms to 2 ms."));
  EXPECT_THAT(gate.Lines(), testing::Each(testing::Not(HasSubstr("gemm"))));
}

TEST(Gate, SaysWhyItCannotCompare) {
  EXPECT_EQ(GateOfJobs({{}}, {{.steps = 0}}).summary, "Not compared: this run has no whole step.");
  EXPECT_THAT(GateOfJobs({{.steps = 0}}, {{}}).summary, HasSubstr("the baseline has no whole"));
  const Gate few = GateOfJobs({{}}, {{.steps = 5, .first_step_us = 1'000'000}});
  EXPECT_EQ(few.verdict, GateVerdict::kNotCompared);
  EXPECT_THAT(few.summary, HasSubstr("this run has 4 and the baseline 20"));
  const std::vector<double> steps(10, 1e6);
  const Gate hung = JudgeGate({{{.step_ns = steps}}}, {{{.step_ns = steps}}, "Rank 1 died"}, 0.05);
  EXPECT_EQ(hung.summary, "Not compared: this run broke off. Rank 1 died.");
}

TEST(Gate, LeavesOutStartUpButNotTheTimeBetweenSteps) {
  EXPECT_EQ(GateOfJobs({{}}, {{.first_step_us = 1'000'000}}).verdict, GateVerdict::kPassed);
  const Gate gate = GateOfJobs({{}}, {{.between_us = 3000}});
  EXPECT_EQ(gate.verdict, GateVerdict::kUnclear);
  EXPECT_THAT(gate.summary, HasSubstr("the time between them"));
}

TEST(Gate, JudgesEachJobAlone) {
  const GatedJob actor{.name = "actor"};
  const GatedJob learner{.name = "learner", .load_us = 50'000};
  EXPECT_EQ(GateOfJobs({actor, learner}, {learner, actor}).verdict, GateVerdict::kPassed);
  const Gate one = GateOfJobs({actor, learner}, {{.name = "actor", .load_us = 2000}, learner});
  EXPECT_EQ(one.verdict, GateVerdict::kSlower);
  EXPECT_EQ(one.jobs.at(0).job, "actor");
  EXPECT_EQ(GateOfJobs({actor, learner}, {actor}).verdict, GateVerdict::kNotCompared);
  EXPECT_THAT(GateOfJobs({actor, learner}, {{.name = "a"}, {.name = "b"}}).summary,
              HasSubstr("no partner"));
}

}  // namespace
}  // namespace planetrace::report
