// The parts of steps, and steps from what repeats.
#include <gmock/gmock.h>

#include <random>

#include "absl/strings/str_cat.h"
#include "proto/analysis/process_analysis.h"
#include "proto/xplane/chunk_builder.h"
#include "proto/xplane/training_stats.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::analysis {
namespace {

// The events of one process, with times in microseconds. Each gets a chunk of its own.
class LoopEvents {
 public:
  static constexpr int64_t kMain = 7;
  static constexpr int64_t kPs = 1'000'000;

  void Add(LineKind kind, absl::string_view name, int64_t start, int64_t end,
           const std::vector<NamedStat>& stats = {}, int64_t thread = kMain) {
    ChunkBuilder builder(kHostPlane, 0);
    builder.Add(builder.RunOf({thread, kind, "", kStartNs}), start * kPs, (end - start) * kPs, name,
                stats);
    chunks_.push_back(builder.Finish());
  }
  void AddStep(int64_t number, int64_t start, int64_t end, std::vector<NamedStat> stats = {}) {
    stats.push_back({stat::kStepNumber, StatValue::Int(number)});
    stats.push_back({stat::kStepOrigin, StatValue::Text(kOptimizerOrigin)});
    Add(LineKind::kSteps, "step", start, end, stats);
  }
  void AddPhase(absl::string_view name, int64_t count, int64_t start, int64_t end,
                int64_t thread = kMain) {
    Add(LineKind::kPhases, name, start, end, {{stat::kPhaseCount, StatValue::Int(count)}}, thread);
  }
  void AddCollective(int64_t bytes, int64_t start) {
    Add(LineKind::kCollectives, "all_reduce", start, start + 1,
        {{stat::kCollectiveBytes, StatValue::Int(bytes)}});
  }

  // It delivers them in any order.
  ProcessSummary Summary(unsigned seed = 1) {
    std::shuffle(chunks_.begin(), chunks_.end(), std::mt19937(seed));
    Names names;
    MemoryBudget budget;
    ProcessAnalysis analysis({.time_base = TimeBase(kStartNs), .main_thread = kMain}, names,
                             budget);
    for (const Chunk& chunk : chunks_) analysis.AddChunk(chunk);
    return analysis.Finish();
  }

 private:
  static constexpr int64_t kStartNs = 1'700'000'000'000'000'000;
  std::vector<Chunk> chunks_;
};

TEST(StepParts, EachMomentCountsForItsInnermostPhaseAndPausesCountBesides) {
  constexpr int64_t kPs = LoopEvents::kPs;
  for (unsigned seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto length = [&] { return static_cast<int64_t>(10 + random() % 90); };
    LoopEvents events;
    std::vector<StepParts> expected;
    int64_t now = 0;
    for (int i = 0; i < 8; ++i) {
      const int64_t start = now;
      StepParts& parts = expected.emplace_back();
      const auto add = [&](absl::string_view name, int64_t& part_ps) {
        const int64_t us = length();
        events.AddPhase(name, i, now, now + us);
        now += us;
        part_ps += us * kPs;
      };
      now += length();
      add(kLoadingPhase, parts.loading_ps);
      events.AddPhase(kLoadingPhase, i, now, now + 5, /*thread=*/8);  // It prefetches.
      // With a closure, the optimizer's call holds the passes.
      const bool has_closure = random() % 2 == 0;
      const int64_t passes_start = now;
      for (auto passes = 1 + random() % 3; passes > 0; --passes) {
        add(kForwardPhase, parts.forward_ps);
        add(kBackwardPhase, parts.backward_ps);
      }
      parts.optimizer_ps = length() * kPs;
      events.AddPhase(kOptimizerPhase, i, has_closure ? passes_start : now,
                      now + parts.optimizer_ps / kPs);
      now += parts.optimizer_ps / kPs;
      events.Add(LineKind::kPauses, kCompilation, start + 1, start + 21);
      events.Add(LineKind::kPauses, kCompilation, start, now, {}, /*thread=*/8);
      events.Add(LineKind::kPauses, kGarbageCollection, start + 5, start + 9,
                 {{stat::kBriefCollectionsNs, StatValue::Int(2000)}}, /*thread=*/8);
      parts.compilation_ps = 20 * kPs;
      parts.gc_ps = 6 * kPs;
      events.AddStep(500 + i, start, now);
    }
    const ProcessSummary found = events.Summary(seed);
    std::vector<StepParts> measured;
    for (const Step& step : found.steps) measured.push_back(step.parts);
    ASSERT_EQ(measured, expected);
    EXPECT_EQ(found.steps_with_parts, expected.size());
    EXPECT_EQ(found.step_origin, StepOrigin::kOptimizer);
    EXPECT_TRUE(found.steps_were_found && !found.step_numbers_are_local);
  }
}

TEST(StepParts, StepsThatShareABatchAreJoinedWithTheirParts) {
  LoopEvents events;
  for (int64_t i = 0; i < 12; ++i) {
    if (i % 2 == 0) events.AddPhase(kLoadingPhase, i / 2, 100 * i + 1, 100 * i + 11);
    events.AddPhase(kOptimizerPhase, i, 100 * i + 70, 100 * i + 100);
    events.AddStep(40 + i, 100 * i, 100 * i + 100);
  }
  const ProcessSummary found = events.Summary();
  ASSERT_EQ(found.steps.size(), 6);
  EXPECT_EQ(found.steps_with_parts, 6);
  EXPECT_EQ(found.steps[1].number, 21);
  EXPECT_EQ(found.steps[1].parts.optimizer_ps, 60 * LoopEvents::kPs);
  EXPECT_EQ(found.steps[1].other_ps(), 130 * LoopEvents::kPs);
}

TEST(RepeatedSteps, ComeFromBatchesWithTheJobsCountUnlessAStepIsUnderWay) {
  LoopEvents events;
  for (int64_t i = 0; i < 6; ++i) events.AddPhase(kLoadingPhase, 70 + i, 100 * i, 100 * i + 30);
  for (int64_t i = 0; i < 9; ++i) events.AddPhase(kLoadingPhase, i, 60 * i, 60 * i + 9, 8);
  const ProcessSummary found = events.Summary();
  EXPECT_EQ(found.step_origin, StepOrigin::kLoading);
  ASSERT_EQ(found.steps.size(), 5);
  EXPECT_EQ(found.steps[0].number, 70);
  EXPECT_EQ(found.steps[0].parts.loading_ps, 30 * LoopEvents::kPs);
  EXPECT_FALSE(found.step_numbers_are_local);

  // The same batches are now those of an evaluation, in the middle of a training step.
  events.AddStep(9, 0, 600, {{stat::kCut, StatValue::Text("start and stop")}});
  EXPECT_THAT(events.Summary().steps, testing::IsEmpty());
}

TEST(RepeatedSteps, ComeFromTheRarestSteadyCollective) {
  LoopEvents events;
  for (int64_t i = 0; i < 20; ++i) {
    for (int64_t layer = 0; layer < 12; ++layer) events.AddCollective(4096, 1000 * i + 70 * layer);
    events.AddCollective(8, 1000 * i + 900);
    if (i % 7 == 0) events.AddCollective(4, 1000 * i + 950);
  }
  const ProcessSummary found = events.Summary();
  EXPECT_EQ(found.step_origin, StepOrigin::kCollective);
  EXPECT_EQ(found.steps.size(), 19);
  EXPECT_EQ(found.step_times.total_ns(), 19'000'000);
  EXPECT_TRUE(found.step_numbers_are_local);
}

TEST(RepeatedSteps, ComeFromNvtxRangesOnlyIfTheirNumbersCountUp) {
  LoopEvents loop;
  LoopEvents stages;
  for (int64_t i = 0; i < 12; ++i) {
    loop.Add(LineKind::kNvtx, absl::StrCat("Iteration ", 30 + i), 100 * i, 100 * i + 90);
    loop.Add(LineKind::kNvtx, "micro_step_0", 100 * i + 5, 100 * i + 20);
    stages.Add(LineKind::kNvtx, absl::StrCat("step ", 1 + i % 3), 100 * i, 100 * i + 90);
  }
  const ProcessSummary found = loop.Summary();
  ASSERT_EQ(found.steps.size(), 12);
  EXPECT_EQ(found.steps[0].number, 30);
  EXPECT_EQ(found.step_origin, StepOrigin::kNumberedRange);
  EXPECT_EQ(stages.Summary().step_origin, StepOrigin::kNone);
}

TEST(RepeatedSteps, AreNotInventedWhereNothingRepeats) {
  for (unsigned seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    LoopEvents events;
    events.AddPhase(kLoadingPhase, 0, 0, 10);
    events.AddPhase(kBackwardPhase, 0, 20, 30);
    int64_t now = 100;
    for (int i = 0; i < 60; ++i) {
      events.AddCollective(64, now += int64_t{2} << random() % 12);
      events.AddCollective(100 + i, now + 1);
    }
    EXPECT_EQ(events.Summary().step_origin, StepOrigin::kNone) << seed;
  }
}

}  // namespace
}  // namespace planetrace::analysis
