// The stages of captures, their tracers' steps, and the answers and notes that the daemon gets.
#include "tracer/agent/captures.h"

#include <optional>
#include <random>

#include "tests/tracer/captures_fixture.h"

namespace planetrace::agent::captures_test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

TEST_F(CapturesTest, ATracerRunsFromTheFirstCaptureThatWantsItToTheLast) {
  Record(1, {{kGpu, 1}, {kLevel, 1}});
  EXPECT_THAT(Steps(), ElementsAre("attach"));
  Record(2, {{kGpu, 1}, {kPython, 1}, {kLevel, 3}});
  EXPECT_THAT(Steps(), ElementsAre("options 0", "prepare", "start"));
  EXPECT_THAT(Answers(), ElementsAre("prepared 1", "started 1", "prepared 2", "started 2"));
  EXPECT_EQ(planetrace_active_level, 3);

  Stop(2);
  EXPECT_THAT(Steps(), ElementsAre("stop", "flush GPU"));
  EXPECT_EQ(planetrace_active_level, 1);
  EXPECT_FALSE(Recording(Source::kPython));
  EXPECT_TRUE(Recording(Source::kCupti));
  EXPECT_EQ(buffer_.account(2).exited, 1);
  EXPECT_EQ(buffer_.account(1).exited, 0);
  const auto stops = Drain(RecordType::kTracerStopped);
  ASSERT_EQ(stops.size(), 1);
  EXPECT_EQ(stops[0].id, static_cast<uint64_t>(Source::kPython));

  Stop(1);
  EXPECT_THAT(Steps(), ElementsAre("detach"));
  EXPECT_THAT(Answers(), ElementsAre("stopped 2", "stopped 1"));
  EXPECT_EQ(planetrace_active_level, 0);
  EXPECT_NE(captures_.region(), nullptr);
  EXPECT_THAT(buffer_.NotesOf(1), IsEmpty());
  EXPECT_THAT(buffer_.NotesOf(2), IsEmpty());
}

TEST_F(CapturesTest, ATracerThatIsOnlyPreparedDoesNotRecord) {
  Record(1, {{kPython, 1}});
  Prepare(2, {{kPython, 1}});
  Steps();
  Stop(1);
  EXPECT_THAT(Steps(), ElementsAre("pause", "flush"));
  EXPECT_FALSE(Recording(Source::kPython));
  EXPECT_EQ(Drain(RecordType::kTracerStopped).size(), 1);
  Start(2);
  EXPECT_THAT(Steps(), ElementsAre("start"));
}

TEST_F(CapturesTest, OptionsFollowTheUnion) {
  Record(1, {{kPython, 1}, {kOption, 1}});
  Steps();
  Record(2, {{kPython, 1}, {kOption, 2}});
  Stop(1);
  EXPECT_THAT(Steps(), ElementsAre("options 3", "options 2", "flush"));
}

TEST_F(CapturesTest, ATracerThatIsStoppingStartsAgainAfterwards) {
  Record(1, {{kGpu, 1}});
  Steps();
  Answers();
  hanging_ = {Source::kCupti};
  Stop(1);
  Record(2, {{kGpu, 1}});
  ReportLoss(Source::kCupti, "of the first run");
  EXPECT_THAT(Answers(), IsEmpty());
  hanging_ = {};
  Pass(100);
  EXPECT_THAT(Steps(), ElementsAre("detach", "attach"));
  EXPECT_THAT(Answers(), ElementsAre("stopped 1", "prepared 2", "started 2"));
  EXPECT_THAT(buffer_.NotesOf(1), ElementsAre("of the first run"));
  EXPECT_THAT(buffer_.NotesOf(2), IsEmpty());
}

TEST_F(CapturesTest, ATracerThatHangsCostsOnlyTheCapturesThatWantIt) {
  hanging_ = {Source::kCupti};
  Record(1, {{kGpu, 1}});
  Record(2, {{kPython, 1}});
  Stop(2);
  EXPECT_THAT(Answers(), ElementsAre("prepared 2", "started 2", "stopped 2"));
  Pass(kPrepareTimeoutMs);
  EXPECT_THAT(Answers(), ElementsAre("prepared 1", "started 1"));

  Stop(1);
  Record(3);
  Stop(3);
  Pass(abi::kTracerStopPatienceMs - 1);
  EXPECT_THAT(Answers(), ElementsAre("prepared 3", "started 3", "stopped 3"));
  Pass(1);
  Record(4, {{kGpu, 1}});
  EXPECT_THAT(Answers(), ElementsAre("stopped 1", "prepared 4", "started 4"));
  EXPECT_THAT(buffer_.NotesOf(1), ElementsAre(HasSubstr("CUPTI tracer was still attaching"),
                                              HasSubstr("CUPTI tracer did not stop")));
  EXPECT_THAT(buffer_.NotesOf(2), IsEmpty());
  EXPECT_THAT(buffer_.NotesOf(3), IsEmpty());
  EXPECT_THAT(buffer_.NotesOf(4), ElementsAre(HasSubstr("CUPTI tracer still hangs")));

  hanging_ = {};
  Pass(0);
  Record(5, {{kGpu, 1}});
  EXPECT_THAT(buffer_.NotesOf(5), IsEmpty());
}

TEST_F(CapturesTest, AFlushThatFailsOrHangsIsALossOfTheStoppingCaptureAlone) {
  for (const uint64_t serial : {1, 2, 3}) Record(serial, {{kPython, 1}});
  flush_fails = true;
  Stop(1);
  hanging_ = {Source::kPython};
  Answers();
  Stop(2);
  Record(4, {{kPython, 1}});
  Pass(abi::kTracerStopPatienceMs);
  EXPECT_THAT(Answers(), ElementsAre("prepared 4", "started 4", "stopped 2"));
  EXPECT_THAT(buffer_.NotesOf(1), ElementsAre("not flushed"));
  EXPECT_THAT(buffer_.NotesOf(2), ElementsAre(HasSubstr("Python tracer did not stop")));
  EXPECT_THAT(buffer_.NotesOf(3), IsEmpty());
  EXPECT_THAT(buffer_.NotesOf(4), IsEmpty());
}

TEST_F(CapturesTest, AFlushThatOutlastsItsCaptureTellsNoStranger) {
  for (const uint64_t serial : {1, 2}) Record(serial, {{kPython, 1}});
  hanging_ = {Source::kPython};
  Stop(2);
  Pass(abi::kTracerStopPatienceMs);
  Record(3, {{kPython, 1}});
  flush_fails = true;
  ASSERT_TRUE(TakeStep(Source::kPython));
  EXPECT_THAT(buffer_.NotesOf(3), IsEmpty());
}

TEST_F(CapturesTest, AStopIsAnsweredInTimeEvenIfItsTracerNeverAttaches) {
  hanging_ = {Source::kCupti};
  Record(1, {{kGpu, 1}});
  Stop(1);
  for (int64_t ms = 0; ms < abi::kStoppedPatienceMs; ms += 100) Pass(100);
  EXPECT_THAT(Answers(), ElementsAre("prepared 1", "started 1", "stopped 1"));
}

TEST_F(CapturesTest, ADaemonWithoutAccountsGetsNoRecordThatItWouldTakeForGarbage) {
  ASSERT_EQ(ftruncate(buffer_.fd(), buffer_.layout().total_bytes), 0);
  buffer_.header().stop_ticks = UINT64_MAX;
  Prepare(1, {{abi::field::kAccount, -1}, {abi::field::kBufferBytes, 0}, {kPython, 1}});
  captures_.Start(1);
  Pass(0);
  EXPECT_EQ(ScopeToRange(Track::kScopes, Begin(Track::kScopes, Name::Copied("overlaps"))), 0);
  Stop(1);
  std::set<RecordType> types;
  for (const TestBuffer::Record& record : buffer_.Drain()) types.insert(record.head.type);
  EXPECT_THAT(types,
              ElementsAre(RecordType::kEnd, RecordType::kWideBegin, RecordType::kThreadName));
  EXPECT_THAT(buffer_.header().notes[0].text, HasSubstr("the daemon is older"));
}

TEST_F(CapturesTest, OnlyALossCountsBeyondTheLastNote) {
  Record(1);
  for (int i = 0; i < 40; ++i) Remark(Source::kScopes, "remark %d", i);
  EXPECT_EQ(buffer_.account(1).notes_taken, abi::kNoteSlots);
  ReportLoss(Source::kScopes, "a loss");
  EXPECT_GT(buffer_.account(1).notes_taken, abi::kNoteSlots);
}

TEST_F(CapturesTest, ATracerWithNoThreadIsALoss) {
  threads_fail = true;
  Record(1, {{kPython, 1}});
  EXPECT_THAT(Answers(), ElementsAre("prepared 1", "started 1"));
  EXPECT_THAT(buffer_.NotesOf(1), ElementsAre(HasSubstr("could not start a thread")));
}

TEST_F(CapturesTest, AStopThatLetsGoOfTheBufferEndsAllAndWaitsForNoOther) {
  Record(1);
  Record(2, {{kGpu, 1}});
  Answers();
  Stop(9);
  EXPECT_THAT(Answers(), ElementsAre("stopped 9"));
  hanging_ = {Source::kCupti};
  Stop(1, /*keep_buffer=*/false);
  Prepare(3);
  EXPECT_THAT(Answers(), ElementsAre("stopped 1", "error 3"));
  hanging_ = {};
  Pass(0);
  EXPECT_THAT(Answers(), ElementsAre("stopped 2"));
  EXPECT_EQ(captures_.region(), nullptr);
  Prepare(4);
  EXPECT_THAT(Answers(), ElementsAre("error 4"));
}

TEST_F(CapturesTest, AnAgentThatStopsByItselfTellsEachCapture) {
  Record(1);
  Prepare(2);
  Answers();
  captures_.Abandon("silence", Captures::Ending::kBroken, now_ms_);
  Pass(0);
  EXPECT_THAT(Answers(), ElementsAre("stopped 1", "stopped 2"));
  EXPECT_THAT(buffer_.NotesOf(2), ElementsAre("silence"));
  EXPECT_EQ(buffer_.account(1).exited, 0);
  EXPECT_EQ(captures_.region(), nullptr);
}

TEST_F(CapturesTest, AnAccountThatIsTakenOrAbsentIsRefused) {
  for (uint64_t serial = 0; serial < abi::kMaxAccounts; ++serial) Prepare(serial);
  EXPECT_THAT(Answers(), testing::Each(testing::StartsWith("prepared")));
  Stop(5);
  Prepare(100, {{abi::field::kAccount, 4}});
  Prepare(101, {{abi::field::kAccount, abi::kMaxAccounts}});
  Prepare(102, {{abi::field::kAccount, 5}});
  EXPECT_THAT(Answers(), ElementsAre("stopped 5", "error 100", "error 101", "prepared 102"));
}

TEST_F(CapturesTest, AStopWaitsBrieflyForARecordThatIsUnderWay) {
  Record(1);
  Record(2);
  Answers();
  std::optional<Writer> writer(std::in_place);
  Stop(1);
  EXPECT_THAT(Answers(), IsEmpty());
  writer.reset();
  Pass(0);
  EXPECT_THAT(Answers(), ElementsAre("stopped 1"));
  writer.emplace();
  Stop(2);
  Pass(1000);
  EXPECT_THAT(Answers(), ElementsAre("stopped 2"));
  EXPECT_THAT(buffer_.NotesOf(1), IsEmpty());
  EXPECT_THAT(buffer_.NotesOf(2), ElementsAre(HasSubstr("in the middle of an event")));
}

TEST_F(CapturesTest, OnlyLastingNotesReachACaptureThatJoinsLater) {
  Record(1, {{kPython, 1}});
  Record(2);
  Prepare(3, {{kPython, 1}});
  ReportLoss(Source::kPython, "a moment");
  ReportLastingLoss(Source::kPython, "a state");
  Audience with_option(Source::kPython);
  with_option.with_options = 1;
  ReportLastingLoss(with_option, "of an option");
  Record(4, {{kPython, 1}, {kOption, 1}});
  for (const uint64_t serial : {1, 3, 4}) Stop(serial);
  Record(5, {{kPython, 1}});
  EXPECT_THAT(buffer_.NotesOf(1), ElementsAre("a moment", "a state"));
  EXPECT_THAT(buffer_.NotesOf(2), IsEmpty());
  EXPECT_THAT(buffer_.NotesOf(3), ElementsAre("a state"));
  EXPECT_THAT(buffer_.NotesOf(4), ElementsAre("a state", "of an option"));
  EXPECT_THAT(buffer_.NotesOf(5), IsEmpty());
}

// Whatever the order of orders, steps and delays, each capture gets its answers once and in order,
// and the tracer's steps follow the diagram of tracers.h.
TEST_F(CapturesTest, AnyInterleavingKeepsTheProtocol) {
  std::mt19937 random(2);
  hanging_ = {Source::kPython, Source::kCupti};
  std::map<uint64_t, std::string> awaited;  // For each serial, the last order that it was given.
  std::string state = "stop";
  const auto check = [&] {
    for (const std::string& step : Steps()) {
      if (step == "prepare") {
        ASSERT_EQ(state, "stop");
      } else if (step == "start") {
        ASSERT_THAT(state, testing::AnyOf("prepare", "pause"));
      } else if (step == "pause") {
        ASSERT_EQ(state, "start");
      } else if (step == "stop" || step == "flush") {
        ASSERT_NE(state, "stop");
      }
      if (step == "prepare" || step == "start" || step == "pause" || step == "stop") state = step;
    }
    for (const std::string& answer : Answers()) {
      const uint64_t serial = std::stoul(answer.substr(answer.find(' ')));
      ASSERT_TRUE(awaited.contains(serial)) << answer;
      ASSERT_FALSE(answer.starts_with("error"));
      if (!answer.starts_with("stopped")) continue;
      ASSERT_EQ(awaited[serial], "stop");
      awaited.erase(serial);
    }
  };
  for (int round = 0; round < 5000 && !HasFailure(); ++round) {
    const uint64_t serial = random() % 3;
    if (random() % 2 == 0) {
      TakeStep(random() % 2 == 0 ? Source::kPython : Source::kCupti);
      Pass(random() % 20 == 0 ? 3000 : 1);
    } else if (!awaited.contains(serial)) {
      awaited[serial] = "prepare";
      Prepare(serial, {{kGpu, random() % 2}, {kPython, random() % 2}, {kOption, random() % 4}});
    } else if (awaited[serial] == "prepare" && random() % 4 != 0) {
      awaited[serial] = "start";
      Start(serial);
    } else if (awaited[serial] != "stop" && random() % 3 == 0) {
      awaited[serial] = "stop";
      Stop(serial);
    }
    check();
  }
  hanging_ = {};
  for (auto& [serial, order] : awaited) {
    if (std::exchange(order, "stop") != "stop") Stop(serial);
  }
  Pass(0);
  check();
  EXPECT_THAT(awaited, IsEmpty());
  EXPECT_EQ(state, "stop");
  EXPECT_EQ(planetrace_active_level, 0);
}

}  // namespace
}  // namespace planetrace::agent::captures_test
