#include "proto/analysis/process_analysis.h"

#include <gmock/gmock.h>

#include <deque>
#include <random>

#include "absl/strings/str_cat.h"
#include "proto/xplane/chunk_builder.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::analysis {
namespace {

constexpr int64_t kZeroNs = 1'700'000'000'000'000'000;
constexpr int64_t kMainThread = 100;
constexpr int64_t kMicrosecondPs = 1'000'000;

struct WrittenEvent {
  int gpu = -1;
  LineKind kind = LineKind::kScopes;
  int64_t line = kMainThread;
  int64_t start_us = 0;
  int64_t end_us = 0;
  std::string name;
  std::vector<NamedStat> stats;
};

// The events of a training loop, and the steps and collectives that it is known to have.
struct TrainingLoop {
  enum Style { kOwnSteps, kTwoOptimizers, kRunsAhead, kStyleCount };

  std::vector<WrittenEvent> events;
  std::vector<std::pair<int64_t, int64_t>> steps_us;
  std::vector<int64_t> collectives_us;

  TrainingLoop(Style style, int iterations, std::mt19937& random) {
    constexpr int kEpochLength = 7;
    const auto between = [&](int64_t low, int64_t high) {
      return std::uniform_int_distribution<int64_t>(low, high)(random);
    };
    const bool has_loader = between(0, 1) == 0;
    int64_t now = 10;
    int64_t epoch_start = now;
    int64_t gpu_free = 0;
    for (int i = 0; i < iterations; ++i) {
      const int64_t start = now;
      const bool ends_epoch = i % kEpochLength == kEpochLength - 1;
      // A GPU that is slower than its host falls further behind, until the epoch's end waits for
      // it.
      const int64_t work_start = std::max(gpu_free, start + 30);
      const int64_t work_end = work_start + (style == kRunsAhead ? between(3200, 4000) : 600);
      now = std::max(now + between(1000, 1500), ends_epoch ? work_end : 0);
      const int64_t number = style == kTwoOptimizers ? 2 * i : i % kEpochLength;
      if (has_loader) AddOperator(kMainThread, start + 1, "enumerate(DataLoader)#next");
      AddOperator(3, start + between(0, 990), "enumerate(DataLoader)#next");  // It prefetches.
      AddOperator(kMainThread, start + 20, "aten::mm");
      AddOperator(2, start + 500, "MmBackward0", {Number(stat::kForwardThread, 1)});
      if (style == kTwoOptimizers) {
        AddMarker(LineKind::kSteps, start, now - 100, number);
        AddMarker(LineKind::kSteps, now - 100, now, number + 1);
      } else {
        AddMarker(LineKind::kScopes, start, now, number);
        AddMarker(LineKind::kSteps, start, now, i);  // A tracer found these too, and they lose.
      }

      const NamedStat step = Number(stat::kStepNumber, number);
      const NamedStat sequence = Number(stat::kCollectiveSequence, i);
      for (const int gpu : {0, 1}) {
        events.push_back({gpu, LineKind::kStream, 7, work_start, work_start + 90, "gemm", {step}});
        events.push_back({gpu,
                          LineKind::kStream,
                          8,
                          work_end - 200 + gpu,
                          work_end,
                          "ncclDevKernel_AllReduce",
                          {step, sequence}});
        collectives_us.push_back(work_end - 200 + gpu);
      }
      events.push_back({-1, LineKind::kNccl, 2, start + 25, start + 28, "AllReduce", {sequence}});
      steps_us.emplace_back(start, now);
      if (style == kRunsAhead) steps_us.back() = {i == 0 ? work_start : gpu_free, work_end};
      gpu_free = work_end;
      if (style == kTwoOptimizers || !ends_epoch) continue;
      AddMarker(LineKind::kScopes, std::exchange(epoch_start, now), now, i / kEpochLength);
    }
    if (style != kTwoOptimizers) AddMarker(LineKind::kScopes, 0, now, 0);  // The whole run.
    events.push_back({-1,
                      LineKind::kRanges,
                      2,
                      gpu_free,
                      gpu_free + 5000,
                      "gloo:barrier",
                      {{stat::kCut, StatValue::Text("end")}, Number(stat::kCommunicatorSize, 4)}});
  }

  static NamedStat Number(absl::string_view key, int64_t value) {
    return {key, StatValue::Int(value)};
  }
  void AddOperator(int64_t line, int64_t start, const char* name,
                   std::vector<NamedStat> stats = {}) {
    events.push_back({-1, LineKind::kTorch, line, start, start + 5, name, std::move(stats)});
  }
  void AddMarker(LineKind kind, int64_t start, int64_t end, int64_t number) {
    events.push_back({-1,
                      kind,
                      kMainThread,
                      start,
                      end,
                      "train",
                      {Number(stat::kIsRoot, 1), Number(stat::kStepNumber, number)}});
  }
};

// Delivers events as a daemon does: each when it ends, in chunks of any size that each have their
// own anchor, with any plane lagging any distance behind the others.
std::vector<Chunk> Deliver(std::vector<WrittenEvent> events, size_t max_rows,
                           std::mt19937& random) {
  std::sort(events.begin(), events.end(), [](const WrittenEvent& a, const WrittenEvent& b) {
    return std::tie(a.end_us, b.start_us) < std::tie(b.end_us, a.start_us);
  });
  std::vector<std::deque<Chunk>> planes;
  for (const int gpu : {-1, 0, 1}) {
    ChunkBuilder builder(gpu < 0 ? kHostPlane : absl::StrCat(kGpuPlanePrefix, gpu), gpu + 1);
    std::deque<Chunk>& chunks = planes.emplace_back();
    size_t rows = 0;
    int64_t anchor_us = 0;
    for (const WrittenEvent& event : events) {
      if (event.gpu != gpu) continue;
      if (builder.row_count() == 0)
        std::tie(rows, anchor_us) = std::pair(1 + random() % max_rows, event.end_us);
      builder.Add(builder.RunOf({event.line, event.kind, "", kZeroNs + anchor_us * 1000}),
                  (event.start_us - anchor_us) * kMicrosecondPs,
                  (event.end_us - event.start_us) * kMicrosecondPs, event.name, event.stats);
      if (builder.row_count() == rows) chunks.push_back(builder.Finish());
    }
    chunks.push_back(builder.Finish());
  }
  std::vector<Chunk> delivered;
  while (!planes.empty()) {
    std::deque<Chunk>& chunks = planes[random() % planes.size()];
    for (size_t count = 1 + random() % chunks.size(); count > 0; --count) {
      delivered.push_back(std::move(chunks.front()));
      chunks.pop_front();
    }
    std::erase_if(planes, [](const std::deque<Chunk>& rest) { return rest.empty(); });
  }
  return delivered;
}

ProcessAnalysis::Options DefaultOptions() {
  return {.time_base = TimeBase(kZeroNs), .main_thread = kMainThread};
}

struct Analyzed {
  ProcessSummary summary;
  std::string text;  // Everything in the summary.
};

Analyzed Analyze(const std::vector<Chunk>& chunks,
                 const ProcessAnalysis::Options& options = DefaultOptions()) {
  Names names;
  MemoryBudget budget;
  ProcessAnalysis analysis(options, names, budget);
  for (const Chunk& chunk : chunks) analysis.AddChunk(chunk);
  Analyzed result{analysis.Finish()};
  const ProcessSummary& all = result.summary;
  result.text =
      absl::StrCat(all.step_times.count(), " steps of ", all.step_times.total_ns(), " ",
                   all.step_times.PercentileNs(50), ", cut ", all.cut_step_ps, ", flags ",
                   all.has_more_steps, all.has_more_collectives, all.steps_were_found,
                   all.runs_ahead_of_gpu, all.first_step_is_start_up, all.exits_after_steps, "\n");
  for (const Step& step : all.steps) {
    absl::StrAppend(&result.text, step.number, " ", step.start_ps, " ", step.end_ps, "\n");
  }
  std::vector<Collective> collectives = all.collectives;
  collectives.insert(collectives.end(), all.open.begin(), all.open.end());
  for (const Collective& item : collectives) {
    absl::StrAppend(&result.text, names[item.name], " ", item.sequence, " ", item.device, " ",
                    item.start_ps, " ", item.end_ps, "\n");
  }
  return result;
}

TEST(ProcessAnalysis, FindsTheLoopsStepsAndCollectivesHoweverADaemonDeliversThem) {
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto style = static_cast<TrainingLoop::Style>(seed % TrainingLoop::kStyleCount);
    const TrainingLoop loop(style, 30, random);
    ProcessAnalysis::Options options = DefaultOptions();
    // With few pending steps, those inside an epoch are decided long before the epoch arrives.
    if (seed % 2 == 0) options.max_pending_steps = 4;
    const ProcessSummary found =
        Analyze(Deliver(loop.events, 1 + random() % 100, random), options).summary;

    std::vector<std::pair<int64_t, int64_t>> steps_us;
    for (const Step& step : found.steps) {
      steps_us.emplace_back(step.start_ps / kMicrosecondPs, step.end_ps / kMicrosecondPs);
    }
    std::vector<int64_t> collectives_us;
    for (const Collective& item : found.collectives) {
      EXPECT_EQ(item.device, collectives_us.size() % 2);
      collectives_us.push_back(item.start_ps / kMicrosecondPs);
    }
    ASSERT_EQ(steps_us, loop.steps_us);
    ASSERT_EQ(collectives_us, loop.collectives_us);
    EXPECT_EQ(found.runs_ahead_of_gpu, style == TrainingLoop::kRunsAhead);
    EXPECT_EQ(found.steps_were_found, style == TrainingLoop::kTwoOptimizers);
    ASSERT_FALSE(found.open.empty());
    EXPECT_EQ(found.open[0].ps(), 5000 * kMicrosecondPs);
  }
}

TEST(ProcessAnalysis, AnyCuttingAndOrderGiveOneResultWhateverIsSelectedOrKept) {
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    TrainingLoop loop(static_cast<TrainingLoop::Style>(seed % TrainingLoop::kStyleCount), 25,
                      random);
    std::erase_if(loop.events, [&](const WrittenEvent&) { return random() % 40 == 0; });
    ProcessAnalysis::Options options = DefaultOptions();
    if (random() % 2 == 0) options.max_kept = 1 + random() % 30;
    if (random() % 2 == 0) {
      options.selected = {static_cast<int64_t>(random() % 9000) * kMicrosecondPs,
                          static_cast<int64_t>(12000 + random() % 30000) * kMicrosecondPs};
    }
    const std::string whole = Analyze(Deliver(loop.events, 1 << 30, random), options).text;

    std::vector<Chunk> chunks = Deliver(loop.events, 1 + random() % 40, random);
    ProcessAnalysis::Options hurried = options;
    hurried.max_pending_steps = 2 + random() % 8;
    ASSERT_EQ(Analyze(chunks, hurried).text, whole);
    std::shuffle(chunks.begin(), chunks.end(), random);
    ASSERT_EQ(Analyze(chunks, options).text, whole);
  }
}

TEST(ProcessAnalysis, ListsTheEarliestAndStillTimesEveryStep) {
  std::mt19937 random(1);
  const TrainingLoop loop(TrainingLoop::kOwnSteps, 200, random);
  ProcessAnalysis::Options options = DefaultOptions();
  options.max_kept = 10;
  options.max_pending_steps = 16;
  const ProcessSummary found = Analyze(Deliver(loop.events, 50, random), options).summary;
  EXPECT_EQ(found.step_times.count(), 200);
  ASSERT_EQ(found.steps.size(), 10);
  EXPECT_EQ(found.steps.back().start_ps, loop.steps_us[9].first * kMicrosecondPs);
  ASSERT_EQ(found.collectives.size(), 10);
  EXPECT_EQ(found.collectives.back().start_ps, loop.collectives_us[9] * kMicrosecondPs);
  EXPECT_TRUE(found.has_more_steps && found.has_more_collectives);
}

TEST(ProcessAnalysis, TakesOnlyTheStartOfACollectiveOnTheNcclLine) {
  std::vector<WrittenEvent> events;
  for (const char* cut : {"start", "", "abort", "stop"}) {
    const auto number = static_cast<int64_t>(events.size());
    std::vector<NamedStat> stats = {{stat::kCollectiveSequence, StatValue::Int(number)}};
    if (*cut != '\0') stats.push_back({stat::kCut, StatValue::Text(cut)});
    events.push_back({-1, LineKind::kNccl, 2, 10 * number, 5000, "AllReduce", stats});
  }
  std::mt19937 random(1);
  const ProcessSummary found =
      Analyze(Deliver(events, 50, random), {.time_base = TimeBase(kZeroNs)}).summary;
  ASSERT_EQ(found.collectives.size(), 3);
  for (const Collective& collective : found.collectives) {
    EXPECT_EQ(collective.start_ps, 10 * collective.sequence * kMicrosecondPs);
    EXPECT_EQ(collective.ps(), 0);
  }
  EXPECT_TRUE(found.open.empty());
  ASSERT_EQ(found.series.size(), 1);
  EXPECT_TRUE(found.series[0].is_only_queued);
  EXPECT_EQ(found.series[0].last.sequence, 3);
}

TEST(Bursts, StayWithinTheirLimitAndKeepTheLongGapsInAnyOrder) {
  constexpr int64_t kPeriodPs = 1'000'000;
  for (int seed = 0; seed < 10; ++seed) {
    std::mt19937 random(seed);
    std::vector<int64_t> times_ps;
    for (int64_t i = 0; i < 2000; ++i) {
      times_ps.push_back(i % 20 * kPeriodPs + static_cast<int64_t>(random() % 100'000));
    }
    std::shuffle(times_ps.begin(), times_ps.end(), random);
    Bursts bursts(/*max_bursts=*/32, /*max_gap_ps=*/0);
    for (const int64_t time_ps : times_ps) bursts.Add({time_ps, time_ps});
    const std::vector<Burst> kept = bursts.Take().value_or(std::vector<Burst>());
    EXPECT_LT(kept.size(), 64);
    for (const Burst& burst : kept) EXPECT_EQ(burst.start_ps / kPeriodPs, burst.end_ps / kPeriodPs);
    for (const int64_t time_ps : times_ps) {
      ASSERT_TRUE(std::any_of(kept.begin(), kept.end(), [&](const Burst& burst) {
        return burst.start_ps <= time_ps && time_ps <= burst.end_ps;
      }));
    }
  }
}

TEST(Bursts, GiveNoResultRatherThanAWrongOneWhenTheyCannotFit) {
  Bursts bursts(/*max_bursts=*/4, /*max_gap_ps=*/0);
  for (int64_t key = 0; key < 100; ++key) bursts.Add({key, key}, key);
  EXPECT_FALSE(bursts.Take().has_value());
}

}  // namespace
}  // namespace planetrace::analysis
