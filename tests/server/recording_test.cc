// Which rows each subscriber gets, and when the recording wakes to read them.
#include <random>

#include "tests/server/recording_fixture.h"

namespace planetrace {
namespace {

using abi::RecordType;
using abi::Track;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::UnorderedElementsAre;

constexpr int64_t kDayMs = 86'400'000;

TEST_F(RecordingTest, EachSubscriberGetsItsOwnWindowLevelAndTracers) {
  const Listener& coarse = Subscribe(100, 900, {.level = 1});
  const Listener& python = Subscribe(300, 500, {2, Selection::kPython});
  const Listener& torch = Subscribe(100, 900, {3, Selection::kTorch});
  const Listener& shapes = Subscribe(0, 450, {1, Selection::kTorch | Selection::kTorchShapes});
  At(200).Write(RecordType::kWideBegin, "step", {.level = 1});
  At(310).Write(RecordType::kInstant, "normal", {.level = 2});
  At(320).Write(RecordType::kInstant, "detail", {.level = 3});
  At(330).Write(RecordType::kWideBegin, "secret.py", {.track = Track::kPython});
  At(400).Write(RecordType::kWideBegin, "mm",
                {.track = Track::kTorch, .key = "shape", .text = "[3]"});
  At(410).Write(RecordType::kWideEnd, "", {.track = Track::kTorch});
  At(600).Write(RecordType::kWideEnd, "");
  At(1000);
  EXPECT_THAT(coarse.rows, ElementsAre("step 200-600"));
  EXPECT_THAT(coarse.tables, ElementsAre("step"));
  EXPECT_THAT(python.rows, UnorderedElementsAre("step 300-500 cut=start and stop", "normal 310-310",
                                                "secret.py 330-500 cut=stop"));
  EXPECT_THAT(torch.rows, UnorderedElementsAre("step 200-600", "normal 310-310", "detail 320-320",
                                               "mm 400-410"));
  EXPECT_THAT(torch.tables, ElementsAre("detail", "mm", "normal", "step"));
  EXPECT_THAT(shapes.rows, UnorderedElementsAre("step 200-450 cut=stop", "mm 400-410 shape=[3]"));
  for (const Listener& listener : listeners_) {
    EXPECT_EQ(listener.process.status(), "complete");
    EXPECT_EQ(listener.process.events(), listener.rows.size());
  }
  EXPECT_FALSE(job_->has_buffer());
}

// Scopes open and close at random on three tracks, while subscribers come and go.
TEST_F(RecordingTest, AnyOverlapGivesEachSubscriberWhatItWouldGetFromTheWholeTrace) {
  struct Scope {
    std::string name;
    Selection needs;
    int64_t start_ms;
    int64_t end_ms = INT32_MAX;
  };
  constexpr Track kTracks[] = {Track::kScopes, Track::kPython, Track::kTorch};
  std::mt19937 random(1);
  std::vector<Selection> selections = {{3, Selection::kPython | Selection::kTorch}};
  Subscribe(0, 30'000, selections[0]);
  std::deque<Scope> scopes;
  std::vector<Scope*> open[3];
  for (int64_t ms = 1; ms < 20'000; ms += 2 * (1 + random() % 10)) {
    At(ms);
    if (random() % 40 == 0) {
      selections.push_back({static_cast<uint16_t>(1 + random() % 3),
                            static_cast<uint16_t>(random() & selections[0].tracers)});
      const int64_t start_ms = ms + 1 + 2 * (random() % 400);
      Subscribe(start_ms, start_ms + 2 * (random() % 3000), selections.back());
    }
    const size_t track = random() % 3;
    std::vector<Scope*>& stack = open[track];
    WideOptions options{.track = kTracks[track], .depth = static_cast<uint16_t>(stack.size())};
    if (!stack.empty() && random() % 2 == 0) {
      --options.depth;
      stack.back()->end_ms = ms;
      stack.pop_back();
      job_->Write(RecordType::kWideEnd, "", options);
      continue;
    }
    options.level = track == 0 ? 1 + random() % 3 : 0;
    stack.push_back(
        &scopes.emplace_back(Scope{absl::StrCat("s", scopes.size()),
                                   {options.level, Selection::BitOf(abi::SourceOf(options.track))},
                                   ms}));
    job_->Write(RecordType::kWideBegin, stack.back()->name, options);
  }
  At(31'000);

  ASSERT_GT(listeners_.size(), 30);
  for (size_t i = 0; i < listeners_.size(); ++i) {
    const int64_t start_ms = (listeners_[i].asked.start_ns - origin_ns_) / kNsPerMs;
    const int64_t stop_ms = (listeners_[i].asked.stop_ns - origin_ns_) / kNsPerMs;
    std::multiset<std::string> expected;
    for (const Scope& scope : scopes) {
      if (!selections[i].Covers(scope.needs) || scope.end_ms < start_ms || scope.start_ms > stop_ms)
        continue;
      constexpr const char* kCuts[] = {"", " cut=start", " cut=stop", " cut=start and stop"};
      expected.insert(absl::StrCat(
          scope.name, " ", std::max(scope.start_ms, start_ms), "-", std::min(scope.end_ms, stop_ms),
          kCuts[(scope.start_ms < start_ms) + 2 * (scope.end_ms > stop_ms)]));
    }
    EXPECT_EQ(std::multiset(listeners_[i].rows.begin(), listeners_[i].rows.end()), expected);
    EXPECT_EQ(listeners_[i].process.status(), "complete");
  }
}

TEST_F(RecordingTest, WhatIsOpenIsSeenWhileItIsOpen) {
  const Listener& long_one = Subscribe(0, 9000);
  At(100).Write(RecordType::kWideBegin, "stuck");
  At(200).Write(RecordType::kRangeStart, "request", {}, 5);
  At(3000);
  const Listener& glimpse = Subscribe(4000, 4100);
  At(4200);
  EXPECT_THAT(glimpse.rows, UnorderedElementsAre("stuck 4000-4100 cut=start and stop",
                                                 "request 4000-4100 cut=start and stop"));
  At(5000).Write(RecordType::kWideEnd, "");
  At(6000).Write(RecordType::kRangeEnd, "", {}, 5);
  At(9100);
  EXPECT_THAT(long_one.rows, ElementsAre("stuck 100-5000", "request 200-6000"));
}

TEST_F(RecordingTest, AKernelIsLabelledOnlyWithScopesThatItsSubscriberAskedFor) {
  const Listener& plain = Subscribe(0, 900, {2, Selection::kCupti});
  const Listener& torch = Subscribe(0, 900, {2, Selection::kCupti | Selection::kTorch});
  const Listener& no_gpu = Subscribe(0, 900);
  job_->header().expects_gpu_work = 1;
  At(100).Write(GpuRecordOf(RecordType::kGpuDevice, abi::GpuDevice{.is_visible = 1}, 0, "card"));
  job_->Write(RecordType::kWideBegin, "mine");
  At(110).Write(RecordType::kWideBegin, "aten::mm",
                {.track = Track::kTorch, .key = "shape", .text = "[3]"});
  Launch(120, 1, "gemm");
  At(1000);
  const auto kernel_of = [](const Listener& listener) {
    return *std::ranges::find_if(listener.rows,
                                 [](const auto& row) { return row.starts_with("gemm"); });
  };
  EXPECT_THAT(kernel_of(plain), testing::EndsWith("tf_op=mine:mine level 0=mine"));
  EXPECT_THAT(kernel_of(torch),
              testing::EndsWith("tf_op=aten/mm:mm level 0=mine level 1=aten::mm"));
  EXPECT_EQ(plain.rows.size(), 3);
  EXPECT_THAT(no_gpu.rows, ElementsAre("mine 100-900 cut=stop"));
}

TEST_F(RecordingTest, AKernelGoesOnWaitingForItsLaunchWhenAnotherSubscriberEnds) {
  const Listener& gpu = Subscribe(0, 900, {2, Selection::kCupti});
  Subscribe(0, 200);
  job_->header().expects_gpu_work = 1;
  At(100).Write(GpuRecordOf(RecordType::kGpuDevice, abi::GpuDevice{.is_visible = 1}, 0, "card"));
  job_->Write(RecordType::kWideBegin, "mine");
  const uint64_t ticks = At(120).ticks();
  const abi::GpuActivity kernel{.end_ns = ticks, .correlation = 1, .kind = abi::GpuKind::kKernel};
  job_->Write(GpuRecordOf(RecordType::kGpuActivity, kernel, ticks, "gemm"));
  const abi::ApiCall call{.end_ns = ticks, .correlation = 1, .thread_id = ScriptedAgent::kThreadId};
  At(300).Write(GpuRecordOf(RecordType::kApiCall, call, ticks, "cudaLaunchKernel"));
  At(1000);
  EXPECT_THAT(gpu.rows, testing::Contains(testing::EndsWith("level 0=mine")));
}

TEST_F(RecordingTest, AWindowThatClosedBeforeItOpenedHoldsNothing) {
  Subscribe(0, 900);
  At(100).Write(RecordType::kWideBegin, "open");
  const Listener& cancelled = Subscribe(205, 200);
  At(199).is_frozen = true;
  At(210).is_frozen = false;
  At(220);
  EXPECT_EQ(cancelled.stage, Subscriber::Stage::kFinished);
  EXPECT_THAT(cancelled.rows, ElementsAre());
}

TEST_F(RecordingTest, AJobThatRingsWithoutEndCannotMakeItSpin) {
  Subscribe(0, 9000);
  job_->header().free_chunks = 0;
  simulation_.processes.emplace_back([this] { job_->header().doorbell = 0; });
  At(1000);
  simulation_.processes.pop_back();
  EXPECT_LT(simulation_.steps, 600);
  const Listener& later = Subscribe(1100, 1200);
  At(1300);
  EXPECT_THAT(later.process.notes(), testing::Contains(HasSubstr("ran full before the window")));
}

TEST_F(RecordingTest, AThreadThatIsNamedLateIsRenamedForEachSubscriber) {
  const Listener& first = Subscribe(0, 2000);
  const Listener& second = Subscribe(0, 3000);
  At(100).Write(RecordType::kInstant, "event");
  At(1000).Write(RecordType::kThreadName, "loader", {}, ScriptedAgent::kThreadId);
  At(3100);
  EXPECT_EQ(first.line_name, "loader");
  EXPECT_EQ(second.line_name, "loader");
}

TEST_F(RecordingTest, ItSleepsUntilTheJobRings) {
  At(60'000);
  EXPECT_EQ(simulation_.steps, 0);
  Subscribe(60'000, 200'000);
  At(120'100).Write(RecordType::kInstant, "event");
  At(120'101);
  EXPECT_LT(simulation_.steps, 2 * 60 + 10);

  // A burst fills the buffer many times over before the next time that it would wake by itself.
  for (int64_t ms = 120'101; ms < 120'400; ++ms) {
    At(ms);
    for (int i = 0; i < 50; ++i) job_->Write(RecordType::kInstant, "burst");
  }
  At(200'001);
  EXPECT_EQ(listeners_[0].process.events(), 1 + 299 * 50);
  simulation_.steps = 0;
  At(900'000);
  EXPECT_EQ(simulation_.steps, 0);
}

// Each day's name takes the place, and the id, of the one from two days before.
TEST_F(RecordingTest, ItLastsForMonthsWithNewNamesEachDay) {
  const Listener& months = Subscribe(0, 201 * kDayMs);
  At(1).Write(RecordType::kWideBegin, "main");
  std::vector<std::string> expected;
  for (uint32_t day = 0; day < 200; ++day) {
    const int64_t ms = day * kDayMs + 2000;
    simulation_.Sleep(
        absl::Nanoseconds(origin_ns_ + (ms - 1000) * kNsPerMs - simulation_.WallNs()));
    ASSERT_EQ(At(ms).header().names_released, day);
    const std::string name = absl::StrCat("day ", day);
    const uint32_t id =
        job_->AddName(day % 2 * job_->names_bytes() / 2 + abi::kNameAlignment, name);
    job_->Write(ShortRecord(RecordType::kBegin, 1, job_->ticks(), id));
    job_->Write(ShortRecord(RecordType::kEnd, 1, At(ms + 3).ticks()));
    job_->header().names_retired = day + 1;
    expected.push_back(absl::StrCat(name, " ", ms, "-", ms + 3));
    At(ms + 1000);
  }
  EXPECT_EQ(months.rows, expected);

  const int64_t ms = 199 * kDayMs + 4000;
  const Listener& late = Subscribe(ms, ms + 5);
  At(ms + 6);
  EXPECT_THAT(late.rows,
              ElementsAre(absl::StrCat("main ", ms, "-", ms + 5, " cut=start and stop")));
}

}  // namespace
}  // namespace planetrace
