#include "server/recording/recording.h"

#include <gmock/gmock.h>

#include <deque>
#include <random>
#include <set>

#include "proto/xplane/chunk_codec.h"
#include "tests/server/row_texts.h"
#include "tests/server/scripted_agent.h"

namespace planetrace {
namespace {

using abi::RecordType;
using abi::Track;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::UnorderedElementsAre;

constexpr int64_t kDayMs = 86'400'000;

// Keeps its rows as texts, with times in milliseconds from `origin_ns`.
struct Listener : Subscriber {
  Window window() const override { return asked; }
  absl::Status Take(SharedChunk& shared) override {
    EXPECT_NE(stage, Stage::kFinished);
    if (!refusal.ok()) return refusal;
    // As a client would read it, so that times which a chunk cannot hold would show.
    const Chunk chunk = DecodeChunk(EncodeChunk(shared.chunk()).value()).value();
    AppendRowTexts(chunk, origin_ns, kNsPerMs, rows);
    for (const EventType& type : chunk.types) tables.insert(type.name);
    tables.insert(chunk.strings.begin(), chunk.strings.end());
    for (const Run& run : chunk.runs) line_name = run.line.name;
    return absl::OkStatus();
  }
  void OnProgress(Stage now, v1::Process report) override {
    EXPECT_NE(std::exchange(stage, now), Stage::kFinished);
    process = std::move(report);
  }

  int64_t origin_ns = 0;
  Window asked;
  absl::Status refusal;
  Stage stage = Stage::kPreparing;
  v1::Process process;
  std::vector<std::string> rows;
  std::set<std::string> tables;
  std::string line_name;
};

class RecordingTest : public testing::Test {
 protected:
  RecordingTest() { Connect({}); }

  void Connect(const ScriptedAgent::Options& options) {
    recording_.reset();
    job_ = std::make_unique<ScriptedAgent>(simulation_, options);
    recording_ = std::make_unique<Recording>(context_, job_->agent);
    job_->on_event = [this](const auto& /*agent*/, Agent::Event event) {
      event == Agent::Event::kHello ? recording_->AnswerHello([] {}) : recording_->Wake();
    };
    job_->SayHello();
  }

  Listener& Subscribe(int64_t start_ms, int64_t stop_ms, Selection selection = {.level = 2}) {
    Listener& listener = listeners_.emplace_back();
    listener.origin_ns = origin_ns_;
    listener.asked = {origin_ns_ + start_ms * kNsPerMs, origin_ns_ + stop_ms * kNsPerMs};
    recording_->Subscribe(
        {.subscriber = &listener, .selection = selection, .asked_bytes = abi::kMinBufferBytes});
    recording_->Wake();
    simulation_.RunFor(absl::ZeroDuration());
    return listener;
  }

  // Runs up to that time, and returns the job.
  ScriptedAgent& At(int64_t ms) {
    simulation_.RunFor(absl::Nanoseconds(origin_ns_ + ms * kNsPerMs - simulation_.WallNs()));
    return *job_;
  }

  void Launch(int64_t ms, uint32_t correlation, const std::string& kernel) {
    const uint64_t start = At(ms).ticks();
    const uint64_t end = At(ms + 2).ticks();
    job_->Write(GpuRecordOf(
        RecordType::kApiCall,
        abi::ApiCall{
            .end_ns = end, .correlation = correlation, .thread_id = ScriptedAgent::kThreadId},
        start, "cudaLaunchKernel"));
    job_->Write(GpuRecordOf(
        RecordType::kGpuActivity,
        abi::GpuActivity{.end_ns = end, .correlation = correlation, .kind = abi::GpuKind::kKernel},
        start, kernel));
  }

  Simulation simulation_;
  DaemonClock clock_{simulation_, abi::ClockKind::kCounter};
  const int64_t origin_ns_ = clock_.NowNs();
  BufferBudget budget_{abi::kMinBufferBytes};  // So a second buffer at once would be refused.
  const RecordingContext context_{simulation_, clock_, budget_, testing::TempDir()};
  std::deque<Listener> listeners_;
  std::unique_ptr<ScriptedAgent> job_;
  std::unique_ptr<Recording> recording_;
};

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

TEST_F(RecordingTest, EachSubscriberHasItsOwnLosses) {
  Listener& full = Subscribe(0, 900);
  const Listener& dropping = Subscribe(100, 800);
  const Listener& unharmed = Subscribe(0, 900);
  full.refusal = absl::ResourceExhaustedError("its disk is full");
  At(200).Write(RecordType::kInstant, "event");
  EXPECT_EQ(job_->account(1).start_ticks + 2 * 100 * kNsPerMs, job_->ticks());
  EXPECT_EQ(job_->account(1).stop_ticks - 2 * 600 * kNsPerMs, job_->ticks());
  job_->account(1).dropped = 5;
  At(1000);
  EXPECT_THAT(full.process.reason(), HasSubstr("1 event dropped, because its disk is full"));
  EXPECT_EQ(std::pair(dropping.process.events(), dropping.process.dropped()), std::pair(1UL, 5UL));
  EXPECT_EQ(unharmed.process.status(), "complete");
  EXPECT_THAT(unharmed.rows, ElementsAre("event 200-200"));
}

TEST_F(RecordingTest, AnAccountStartsEmptyHoweverOftenItIsUsed) {
  Subscribe(0, 900'000);
  for (int64_t ms = 0; ms < 10 * 3 * abi::kMaxAccounts; ms += 10) {
    At(ms);
    const Listener& listener = Subscribe(ms + 1, ms + 5);
    ++job_->account(1).dropped;
    At(ms + 9);
    ASSERT_EQ(listener.process.dropped(), 1);
  }
}

TEST_F(RecordingTest, AStopThatIsNeverAnsweredCostsOnlyThatSubscriber) {
  const Listener& hung = Subscribe(0, 100);
  const Listener& other = Subscribe(0, 2000);
  job_->hangs_at_stop_of = 1;
  At(1500).Write(RecordType::kInstant, "event");
  At(2001);
  EXPECT_EQ(other.stage, Subscriber::Stage::kFinished);
  EXPECT_EQ(other.process.status(), "complete");
  At(7000);
  EXPECT_THAT(hung.process.reason(), HasSubstr("did not answer in time"));
}

TEST_F(RecordingTest, ANewcomerDoesNotWaitForAStopThatHangs) {
  Subscribe(0, 100);
  job_->hangs_at_stop_of = 1;
  At(150);
  const Listener& next = Subscribe(200, 300);
  At(250).Write(RecordType::kInstant, "event");
  At(301);
  EXPECT_THAT(next.rows, ElementsAre("event 250-250"));
  EXPECT_EQ(next.stage, Subscriber::Stage::kFinished);
  EXPECT_EQ(next.process.status(), "complete");
  EXPECT_FALSE(At(7000).has_buffer());
}

TEST_F(RecordingTest, ALossThatFoundNoRoomAmongTheNotesStillShows) {
  const Listener& listener = Subscribe(0, 100);
  job_->account(0).notes_taken = abi::kNoteSlots + 1;
  At(200);
  EXPECT_EQ(listener.process.status(), "partial");
}

TEST_F(RecordingTest, ANewcomerWaitsForABufferThatIsClosing) {
  Connect({.accounts = 0});
  Subscribe(0, 100);
  At(99).is_frozen = true;
  At(150);
  const Listener& next = Subscribe(200, 300);
  At(160).is_frozen = false;
  At(250).Write(RecordType::kInstant, "event");
  At(400);
  EXPECT_THAT(next.rows, ElementsAre("event 250-250"));
  EXPECT_EQ(next.process.status(), "complete");
}

TEST_F(RecordingTest, AProcessThatDiesEndsEverySubscription) {
  const Listener& open = Subscribe(0, 900);
  const Listener& waiting = Subscribe(5000, 6000);
  At(100).Write(RecordType::kWideBegin, "last");
  At(200).Leave();
  At(201);
  EXPECT_THAT(open.rows, ElementsAre("last 100-200 cut=exit"));
  EXPECT_THAT(open.process.reason(), HasSubstr("killed"));
  EXPECT_EQ(waiting.process.status(), "skipped");
  EXPECT_NE(budget_.Take(1), 0);
}

TEST_F(RecordingTest, AProcessThatEndsInMidStepIsCutAfterItsLastEvent) {
  for (int reading = 1; reading <= 2; ++reading) {
    Connect({});
    const int64_t ms = 1000 * reading;
    At(ms);
    const Listener& listener = Subscribe(ms, ms + 900);
    At(ms + 100).Write(RecordType::kWideBegin, "outer");
    simulation_.while_preempted = [this] {
      simulation_.Sleep(absl::Milliseconds(5));
      job_->Write(RecordType::kInstant, "last");
      job_->Leave();
    };
    simulation_.readings_until_preemption = reading;
    recording_->Wake();
    At(ms + 200);
    EXPECT_THAT(listener.rows,
                testing::Contains(absl::StrCat("outer ", ms + 100, "-", ms + 105, " cut=exit")));
  }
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

TEST_F(RecordingTest, AnAgentWithoutAccountsServesOneSubscriberAtATime) {
  Connect({.accounts = 0});
  const Listener& first = Subscribe(0, 900);
  const Listener& second = Subscribe(0, 900);
  At(100).Write(RecordType::kInstant, "event");
  job_->header().dropped = 2;
  At(1000);
  EXPECT_EQ(std::pair(first.process.events(), first.process.dropped()), std::pair(1UL, 2UL));
  EXPECT_EQ(second.process.status(), "failed");
  EXPECT_THAT(second.process.reason(), HasSubstr("release 9.9, serves only one at a time"));
  EXPECT_EQ(Subscribe(1100, 1200).stage, Subscriber::Stage::kRecording);
}

TEST_F(RecordingTest, EveryHelloIsAnswered) {
  using enum abi::MessageType;
  Subscribe(2000, 3000);
  job_->SayHello();
  At(2500).SayHello();
  At(2501);
  EXPECT_THAT(job_->heard, ElementsAre(kIdle, kPrepare, kIdle, kStart, kIdle));
  EXPECT_THAT(job_->answered_hellos, ElementsAre(1, 2, 3));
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
