#include <gmock/gmock.h>
#include <sys/syscall.h>

#include <random>

#include "absl/strings/str_cat.h"
#include "server/convert/process_converter.h"
#include "server/convert/slice.h"
#include "tests/support/record_bytes.h"

namespace planetrace {
namespace {

using abi::Activity;

// Feeds a sampler's records to a converter whose ticks are nanoseconds. Times here are
// milliseconds.
class SampleRecords : public testing::Test, public PlaneOutput {
 protected:
  SampleRecords() { Start(); }

  template <typename Record>
  absl::Status Write(abi::RecordType type, Record record, const std::string& rest = "") {
    const auto size = static_cast<uint32_t>(sizeof record + abi::Padded(rest.size()));
    record.head = {type, abi::Track::kScopes, 0, size, static_cast<uint64_t>(now_ns)};
    return converter_.Add(writer_, 1, BytesOf(record) + PaddedText(rest));
  }
  void Start() {
    ASSERT_TRUE(Write(abi::RecordType::kSamplerStart, abi::SamplerStart{}).ok());
    Define(0, "f");
    Define(1, "g");
  }
  void Define(uint32_t id, const std::string& name) {
    const abi::PythonFunction function{.id = id, .name_bytes = static_cast<uint16_t>(name.size())};
    ASSERT_TRUE(Write(abi::RecordType::kPythonFunction, function, name).ok());
  }
  void See(uint32_t thread, Activity activity, const std::vector<uint16_t>& functions = {}) {
    std::string frames;
    for (const uint16_t id : functions) frames.insert(0, BytesOf(abi::PythonFrame{id}));
    const abi::ThreadSample sample{.thread_id = thread,
                                   .activity = activity,
                                   .python_frames = static_cast<uint16_t>(functions.size()),
                                   .system_call = SYS_futex,
                                   .gil_holder = 9};
    ASSERT_TRUE(Write(abi::RecordType::kThreadSample, sample, frames).ok());
  }
  void Tick(int64_t ms, uint32_t missed = 0, uint32_t late_ms = 0) {
    now_ns = ms * kNsPerMs;
    const abi::SampleTick tick{.period_us = 10'000, .missed = missed, .late_us = late_ms * 1000};
    ASSERT_TRUE(Write(abi::RecordType::kSampleTick, tick).ok());
    converter_.Flush();
  }
  std::vector<std::string> Finish() {
    converter_.Finish(now_ns);
    return rows_;
  }

  void Deliver(ConvertedChunk converted) override {
    EXPECT_FALSE(Slice::For(converted, {}, window_)->CopyFrom(converted.chunk).RowCount() > 0);
    const Chunk chunk =
        Slice::For(converted, {.tracers = Selection::kSamples}, window_)->CopyFrom(converted.chunk);
    ++chunks_;
    for (const planetrace::Run& run : chunk.runs) {
      names_[run.line.id] = run.line.name;
      for (const Row& row : run.rows) {
        const Sample sample = ReadSample(chunk, row).value();
        std::string stack;
        for (const StackFrame& frame : chunk.stacks.FramesOf(sample.stack)) {
          absl::StrAppend(&stack, "/", frame.function);
        }
        const int64_t start_ms = (run.line.timestamp_ns + row.start_ps / 1000) / kNsPerMs;
        const int64_t ms = row.duration_ps / 1000 / kNsPerMs;
        ms_in_[absl::StrCat(run.line.id, stack)] += ms;
        rows_.push_back(absl::StrCat(run.line.id, " ", start_ms, "-", start_ms + ms, " ",
                                     sample.count, "x ", stack, " ", NameOf(sample.activity), " ",
                                     sample.system_call, sample.gil_holder));
      }
    }
  }
  void Count(Irregularity kind, Selection /*needs*/, std::optional<Span> /*span*/) override {
    ++counts_[kind];
  }

  Window window_{0, kNeverNs};
  uint32_t writer_ = 1;
  int chunks_ = 0;
  std::vector<std::string> rows_;
  std::map<std::string, int64_t> ms_in_;
  std::map<int64_t, std::string> names_;  // The latest of each thread.
  std::map<Irregularity, uint64_t> counts_;
  ProcessConverter converter_{*this, {}, testing::TempDir()};
};

TEST_F(SampleRecords, AThreadStaysAsItWasUntilItsNextRecord) {
  See(1, Activity::kRunning, {0, 1});
  See(2, Activity::kBlocked, {1});
  Tick(10);
  Tick(22);
  See(1, Activity::kWaitingForGil, {0});
  Tick(30);
  See(2, Activity::kEnded);
  Tick(40);
  EXPECT_THAT(Finish(), testing::ElementsAre("1 0-22 2x /f/g running 0",
                                             "1 22-40 2x /f waiting for the GIL 9",
                                             "2 0-30 3x /g blocked futex0"));
}

TEST_F(SampleRecords, AReplacedFunctionCountsWhileAThreadIsInIt) {
  constexpr uint32_t kThreads = 1200;  // Their functions' names are more than a process may have.
  for (uint32_t thread = 1; thread <= kThreads; ++thread) {
    Define(0, std::string(60'000, 'x'));
    See(thread, Activity::kRunning, {0});
  }
  Tick(10);
  for (uint32_t thread = 1; thread <= kThreads; ++thread) See(thread, Activity::kEnded);
  Define(0, "f");
  See(1, Activity::kRunning, {0});
  Tick(20);
  Finish();
  EXPECT_EQ(ms_in_[absl::StrCat(kThreads, "/(unknown function)")], 10);
  EXPECT_EQ(ms_in_["1/f"], 10);
}

TEST_F(SampleRecords, TheNamesOfEndedThreadsGoAndThoseOfLivingOnesStay) {
  const auto name = [&](uint32_t thread, const std::string& text, bool is_deliberate) {
    const abi::SampledThreadName record{.thread_id = thread,
                                        .name_bytes = static_cast<uint16_t>(text.size()),
                                        .is_deliberate = is_deliberate};
    ASSERT_TRUE(Write(abi::RecordType::kSampledThreadName, record, text).ok());
    See(thread, Activity::kRunning);
  };
  name(1, "main", true);
  name(2, "old", true);
  Tick(10);
  See(2, Activity::kEnded);
  Tick(100'000);
  name(2, "new", false);
  Tick(100'010);
  Finish();
  EXPECT_EQ(names_, (std::map<int64_t, std::string>{{1, "main"}, {2, "new"}}));

  ThreadNames names;
  names.Set(0, "main", true);
  names.Keep(0);
  for (uint32_t thread = 1; thread < 70'000; ++thread) names.Set(thread, "", false);
  EXPECT_EQ(names.Find(0), "main");
}

TEST_F(SampleRecords, ALateTickStandsForNoMoreThanOneOnTime) {
  See(1, Activity::kRunning, {0});
  Tick(10);
  See(1, Activity::kRunning, {1});
  Tick(27, /*missed=*/0, /*late_ms=*/7);
  EXPECT_THAT(Finish(), testing::ElementsAre("1 0-10 1x /f running 0", "1 10-20 1x /g running 0"));
}

TEST_F(SampleRecords, TornReadsMissedTicksAndAStoppedProcessLeaveGaps) {
  See(1, Activity::kRunning, {0});
  Tick(10);
  See(1, Activity::kTorn);
  Tick(20);
  See(1, Activity::kRunning, {0});
  Tick(30);
  Tick(100, /*missed=*/6);
  Tick(5000);
  EXPECT_THAT(Finish(),
              testing::ElementsAre("1 0-10 1x /f running 0", "1 20-30 1x /f running 0",
                                   "1 90-100 1x /f running 0", "1 4990-5000 1x /f running 0"));
  EXPECT_EQ(counts_[Irregularity::kTornSample], 1U);
  EXPECT_EQ(counts_[Irregularity::kMissedTicks], 1U);
}

TEST_F(SampleRecords, AWindowGetsItsShareOfARowsSamples) {
  window_ = {25 * kNsPerMs, 65 * kNsPerMs};
  See(1, Activity::kRunning, {0});
  for (int ms = 10; ms <= 100; ms += 10) Tick(ms);
  EXPECT_THAT(Finish(), testing::ElementsAre("1 25-65 4x /f running 0"));
}

TEST_F(SampleRecords, AnIdleThreadKeepsItsNamesWhenAFunctionsIdIsUsedAgain) {
  See(1, Activity::kRunning, {0});
  Define(0, "h");
  See(2, Activity::kRunning, {0, 7});
  Tick(10);
  EXPECT_THAT(Finish(), testing::ElementsAre("1 0-10 1x /f running 0",
                                             "2 0-10 1x /h/(unknown function) running 0"));
}

TEST_F(SampleRecords, LateRecordsOfAnEarlierSamplerArePassedOver) {
  See(1, Activity::kRunning, {0});
  Tick(10);
  writer_ = 2;
  Start();
  See(2, Activity::kRunning, {1});
  writer_ = 1;
  See(3, Activity::kRunning, {0});
  writer_ = 2;
  Tick(50);
  EXPECT_THAT(Finish(), testing::ElementsAre("1 0-10 1x /f running 0", "2 40-50 1x /g running 0"));
}

TEST_F(SampleRecords, EveryMomentGoesToOneStackAcrossChunks) {
  std::mt19937 random(1);
  std::map<std::string, int64_t> expected;
  std::string stacks[3] = {"0", "1", "2"};
  for (uint32_t thread = 0; thread < 3; ++thread) See(thread, Activity::kRunning);
  int64_t step_ms = 10;
  for (int64_t ms = 10; ms < 35'000; ms += step_ms = static_cast<int64_t>(5 + random() % 10)) {
    const uint32_t thread = random() % 2;
    std::vector<uint16_t> functions(random() % 4);
    stacks[thread] = absl::StrCat(thread);
    for (uint16_t& id : functions) stacks[thread] += (id = random() % 2) == 0 ? "/f" : "/g";
    See(thread, static_cast<Activity>(1 + random() % 4), functions);
    Tick(ms);
    for (const std::string& stack : stacks) expected[stack] += step_ms;
  }
  Finish();
  EXPECT_EQ(ms_in_, expected);
  EXPECT_EQ(chunks_, 4);
}

TEST_F(SampleRecords, SizesThatPassTheRecordsEndAreMalformed) {
  using abi::RecordType;
  EXPECT_FALSE(Write(RecordType::kThreadSample, abi::ThreadSample{.python_frames = 1}).ok());
  EXPECT_FALSE(Write(RecordType::kThreadSample, abi::ThreadSample{.native_bytes = ~0U}).ok());
  EXPECT_FALSE(Write(RecordType::kPythonFunction, abi::PythonFunction{.name_bytes = 1}).ok());
  EXPECT_FALSE(Write(RecordType::kSampledThreadName, abi::SampledThreadName{.name_bytes = 1}).ok());
  EXPECT_FALSE(Write(RecordType::kSampleTick, abi::SamplerStart{}).ok());
}

}  // namespace
}  // namespace planetrace
