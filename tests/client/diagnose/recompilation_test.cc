#include <functional>
#include <random>

#include "tests/client/diagnose/losses.h"

namespace planetrace::report {
namespace {

using enum LineKind;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr char kNewShape[] = "0/1: tensor 'x' size mismatch at index 0. expected 8, actual 9";

// These two return how long it takes.
int64_t CompileWithTorch(MadeJob& job, int64_t now, const char* function, const char* reason = "") {
  job.Add(kPauses, now, 10'000, "compilation",
          {Text("compiler", "torch.compile"), Text("function", function), Text("reason", reason)});
  return 10'000;
}

int64_t CompileWithJax(MadeJob& job, int64_t now, const std::string& function) {
  for (const char* stage : {"tracing", "lowering", "XLA"}) {
    job.Add(kPauses, std::exchange(now, now + 2000), 2000, "compilation",
            {Text("compiler", "JAX"), Text("function", function), Text("stage", stage)});
  }
  return 6000;
}

// Steps of a millisecond and what `compile` adds to them. Returns their end.
int64_t AddCompilingSteps(MadeJob& job, int first, int count,
                          const std::function<int64_t(int step, int64_t now)>& compile) {
  int64_t now = 0;
  for (int step = first; step < first + count; ++step) {
    const int64_t us = 1000 + compile(step, now);
    job.AddStep(step, std::exchange(now, now + us), us, kSteps);
  }
  return now;
}

TEST(Recompilation, NamesTheFunctionItsPaceAndTheGuard) {
  MadeJob job;
  job.AddRank(0);
  AddCompilingSteps(job, 500, 120, [&](int step, int64_t now) -> int64_t {
    if (step % 30 != 5) return 0;
    return CompileWithTorch(job, now, "net.py:3 forward", kNewShape) +
           CompileWithTorch(job, now + 10'000, "backward pass");
  });
  const Finding finding = LossesOf(job, "recompilation").at(0);
  EXPECT_EQ(finding.summary, "Compiling again takes 40% of the step time, in net.py:3 forward");
  EXPECT_THAT(finding.evidence,
              ElementsAre(HasSubstr("again 4 times, about every 30 steps: 10 ms each, and 80 ms"),
                          HasSubstr(kNewShape)));
  EXPECT_EQ(finding.cause, RootCause::kCompile);
  EXPECT_EQ(finding.causes.at(0).name, "net.py:3 forward");
  EXPECT_THAT(finding.advice, HasSubstr("dynamic=True"));
  EXPECT_THAT(finding.ranks, IsEmpty());
  EXPECT_EQ(finding.when.ps(), 10'000'000'000);
}

TEST(Recompilation, StartUpWarmUpAndAFirstEvaluationAreNone) {
  MadeJob job;
  job.AddRank(0);
  AddCompilingSteps(job, 0, 50, [&](int step, int64_t now) -> int64_t {
    if (step == 0) return CompileWithTorch(job, now, "forward");
    if (step == 1) return CompileWithTorch(job, now, "forward", kNewShape);
    if (step == 20) return CompileWithTorch(job, now, "evaluate");
    if (step != 30) return 0;
    return CompileWithJax(job, now, "add") + CompileWithJax(job, now + 6000, "add");
  });
  EXPECT_THAT(LossesOf(job, "recompilation"), IsEmpty());
}

TEST(Recompilation, InEveryStepCountsFromTheStart) {
  MadeJob job;
  job.AddRank(0);
  AddCompilingSteps(job, 0, 4, [&](int, int64_t now) { return CompileWithJax(job, now, "f"); });
  EXPECT_THAT(LossesOf(job, "recompilation").at(0).evidence[0], HasSubstr("again 3 times in 4"));
}

TEST(Recompilation, TracingAloneIsNone) {
  MadeJob job;
  job.AddRank(0);
  AddCompilingSteps(job, 100, 20, [&](int, int64_t now) {
    job.Add(kPauses, now, 900, "compilation",
            {Text("compiler", "JAX"), Text("function", "f"), Text("stage", "tracing")});
    return 0;
  });
  EXPECT_THAT(LossesOf(job), IsEmpty());
}

TEST(Recompilation, OfAServerTakesSeveralRounds) {
  for (const int rounds : {2, 5}) {
    MadeJob job;
    job.AddRank(0);
    for (int i = 0; i < rounds; ++i) CompileWithTorch(job, 20'000 * i, "decode", "n == 3");
    EXPECT_EQ(LossesOf(job).size(), rounds == 5 ? 1 : 0);
  }
}

TEST(Recompilation, BlamesARankOnlyIfMostDoNotCompile) {
  for (const int compiling : {1, 4}) {
    MadeJob job;
    for (int rank = 0; rank < 4; ++rank) {
      job.AddRank(rank);
      AddCompilingSteps(job, 100, 60, [&](int step, int64_t now) {
        return step % 10 == 0 && rank >= 4 - compiling ? CompileWithJax(job, now, "f") : 0;
      });
    }
    const Finding finding = LossesOf(job, "recompilation").at(0);
    EXPECT_EQ(finding.ranks, compiling == 1 ? std::vector{3} : std::vector<int>());
    EXPECT_EQ(finding.culprits.size(), compiling);
  }
}

TEST(Recompilation, ShowsInTheScopesOfOtherProfilers) {
  for (const bool is_jax : {false, true}) {
    MadeJob job;
    job.AddRank(0);
    AddCompilingSteps(job, 100, 10, [&](int step, int64_t now) {
      if (step % 5 != 0) return 0;
      if (is_jax) {
        job.Add(kImported, now, 5100, "PjitFunction(update)");
        job.Add(kImported, now + 10, 1000, "trace_to_jaxpr_dynamic");
        job.Add(kImported, now + 20, 500, "trace_to_jaxpr_dynamic");
        job.Add(kImported, now + 1050, 4000, "backend_compile_and_load");
      } else {
        job.Add(kTorch, now, 5000, "_compile.compile_inner (dynamo_timed)");
      }
      return 5000;
    });
    const Finding finding = LossesOf(job, "recompilation").at(0);
    EXPECT_DOUBLE_EQ(finding.cost, 0.5);
    EXPECT_THAT(finding.evidence,
                Contains(HasSubstr(is_jax ? "JAX compiled update again 2 times"
                                          : "torch.compile compiled a function again 2 times")));
  }
}

TEST(Recompilation, CostsAllButTheFirstOfEachFunctionInAnyJob) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    MadeJob job;
    job.AddRank(0);
    std::vector<bool> is_known(3 + random() % 20);
    int64_t again_us = 0;
    const int64_t all_us = AddCompilingSteps(job, 0, 80, [&](int step, int64_t now) -> int64_t {
      if (step < kEarlySteps || random() % 6 != 0) return 0;
      const size_t function = random() % is_known.size();
      const int64_t us = CompileWithJax(job, now, absl::StrCat("f", function));
      if (is_known[function]) again_us += us;
      is_known[function] = true;
      return us;
    });
    const std::vector<Finding> findings = LossesOf(job, "recompilation");
    EXPECT_NEAR(findings.empty() ? 0 : findings[0].cost, 1.0 * again_us / all_us, 1e-9) << seed;
  }
}

TEST(Recompilation, AChangeOfModeCountsOnlyFromItsSecondTime) {
  for (const char* guard :
       {"0/0: GLOBAL_STATE changed: grad_mode ", "0/0: self.training == True"}) {
    for (const int every : {50, 20}) {
      MadeJob job;
      job.AddRank(0);
      AddCompilingSteps(job, 501, 80, [&](int step, int64_t now) {
        return step % every == 0 ? CompileWithTorch(job, now, "forward", guard) : 0;
      });
      EXPECT_EQ(LossesOf(job, "recompilation").size(), every == 50 ? 0 : 1) << guard;
    }
  }
}

TEST(Recompilation, ThatEndsInTheFirstStepsIsWarmUp) {
  for (const int last : {3, 25}) {
    MadeJob job;
    job.AddRank(0);
    AddCompilingSteps(job, 0, 100, [&](int step, int64_t now) {
      return step % 2 == 1 && step <= last ? CompileWithTorch(job, now, "forward", kNewShape) : 0;
    });
    EXPECT_EQ(LossesOf(job, "recompilation").size(), last == 3 ? 0 : 1);
  }
}

TEST(Recompilation, OfAJaxServerNeedsNoPausesButMustGoOn) {
  for (const int requests : {20, 50}) {
    MadeJob job;
    job.AddRank(0);
    job.Add(kScopes, 0, 5'000'000, "serve");
    for (int i = 0; i < requests; ++i) CompileWithJax(job, 100'000 * i, "predict");
    EXPECT_EQ(LossesOf(job, "recompilation").size(), requests == 20 ? 0 : 1);
  }
}

TEST(Recompilation, BlamesRanksOnlyIfEachKeepsAtIt) {
  MadeJob job;
  for (int rank = 0; rank < 4; ++rank) {
    job.AddRank(rank);
    AddCompilingSteps(job, 100, 40, [&](int step, int64_t now) -> int64_t {
      if (rank == 0 && step % 10 == 0) return CompileWithJax(job, now, "f");
      return rank == 1 && step % 15 == 0 ? CompileWithTorch(job, now, "g", kNewShape) : 0;
    });
  }
  EXPECT_THAT(LossesOf(job, "recompilation").at(0).ranks, IsEmpty());
}

}  // namespace
}  // namespace planetrace::report
