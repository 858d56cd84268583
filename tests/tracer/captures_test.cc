// Drives the agent's captures with stand-in tracers and no threads. A tracer takes a step only when
// the test lets it, so one that is never let hangs. Time is a number that the test moves on.
#include "tracer/agent/captures.h"

#include <gmock/gmock.h>
#include <linux/futex.h>

#include <latch>
#include <optional>
#include <random>
#include <set>
#include <thread>

#include "tests/tracer/test_buffer.h"
#include "tracer/agent/events.h"
#include "tracer/agent/lost_ends.h"

namespace planetrace::agent {
namespace {

using abi::MessageType;
using abi::RecordType;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Lines = std::vector<std::string>;
using Fields = std::map<std::string_view, int64_t>;

constexpr std::string_view kGpu = abi::field::kGpu;
constexpr std::string_view kPython = abi::field::kPython;
constexpr std::string_view kLevel = abi::field::kLevel;
constexpr std::string_view kOption = "option";
constexpr int64_t kPrepareTimeoutMs = 10'000;

Lines steps_taken;
Lines answers_sent;
std::map<Source, TracerThread*> launched_threads;
bool flush_fails;
bool threads_fail;

// It has every step, as the tracer of an interpreter does.
constexpr Tracer kFakePython = {
    .name = "Python",
    .source = Source::kPython,
    .wanted = [](const abi::Message& request) { return request.Number(kPython) != 0; },
    .options = [](const abi::Message& request) -> uint32_t { return request.Number(kOption); },
    .configure =
        [](uint32_t options) { steps_taken.push_back("options " + std::to_string(options)); },
    .prepare = [](int64_t /*timeout_ms*/) { steps_taken.emplace_back("prepare"); },
    .start = [] { steps_taken.emplace_back("start"); },
    .pause = [] { steps_taken.emplace_back("pause"); },
    .flush =
        [](const Audience& stopping) {
          steps_taken.emplace_back("flush");
          if (flush_fails) ReportLoss(stopping, "not flushed");
        },
    .stop = [] { steps_taken.emplace_back("stop"); }};

constexpr Tracer kFakeCupti = {
    .name = "CUPTI",
    .source = Source::kCupti,
    .wanted = [](const abi::Message& request) { return request.Number(kGpu) != 0; },
    .prepare = [](int64_t /*timeout_ms*/) { steps_taken.emplace_back("attach"); },
    .flush = [](const Audience& /*stopping*/) { steps_taken.emplace_back("flush GPU"); },
    .stop = [] { steps_taken.emplace_back("detach"); }};

bool PretendToStartThread(TracerThread& thread) {
  launched_threads[thread.tracer().source] = &thread;
  return !threads_fail;
}

void KeepAnswer(MessageType type, uint64_t serial, const char* error) {
  const std::string what = error != nullptr                 ? "error "
                           : type == MessageType::kPrepared ? "prepared "
                           : type == MessageType::kStarted  ? "started "
                                                            : "stopped ";
  answers_sent.push_back(what + std::to_string(serial));
}

// A capture's serial is also the number of its account.
class CapturesTest : public testing::Test {
 protected:
  CapturesTest() {
    steps_taken = answers_sent = {};
    launched_threads.clear();
    flush_fails = threads_fail = false;
  }
  ~CapturesTest() override {
    captures_.Abandon("the test is over", Captures::Ending::kBroken, now_ms_);
    Pass(abi::kTracerStopPatienceMs);
    EXPECT_EQ(captures_.region(), nullptr);
  }

  bool TakeStep(Source source) {
    TracerThread* thread = launched_threads[source];
    if (thread == nullptr || thread->step() <= TracerThread::Step::kNone) return false;
    thread->DoStep();
    return true;
  }

  // Lets every tracer that does not hang do all that it can.
  void Pass(int64_t duration_ms) {
    now_ms_ += duration_ms;
    for (bool has_moved = true; has_moved;) {
      captures_.Advance(now_ms_);
      has_moved = false;
      for (const Source source : {Source::kPython, Source::kCupti}) {
        if (!hanging_.contains(source)) has_moved |= TakeStep(source);
      }
    }
  }

  void Prepare(uint64_t serial, Fields fields = {}) {
    fields.insert({{abi::field::kBufferBytes, buffer_.layout().total_bytes},
                   {abi::field::kAccount, serial},
                   {abi::field::kTagLevels, 1},
                   {abi::field::kTimeoutMs, kPrepareTimeoutMs},
                   {kLevel, 2}});
    abi::Message request(MessageType::kPrepare, serial);
    for (const auto& [key, value] : fields) request.Add(key, value);
    captures_.Prepare(request, std::exchange(is_first_, false) ? buffer_.fd() : -1, now_ms_);
    Pass(0);
  }
  void Start(uint64_t serial) {
    buffer_.account(serial).start_ticks = Ticks();
    buffer_.account(serial).stop_ticks = UINT64_MAX;
    captures_.Start(serial);
    Pass(0);
  }
  void Record(uint64_t serial, const Fields& fields = {}) {
    Prepare(serial, fields);
    Start(serial);
  }
  void Stop(uint64_t serial, bool keep_buffer = true) {
    captures_.Stop(serial, keep_buffer, now_ms_);
    Pass(0);
  }

  static void FillBuffer() {
    while (Emit(RecordType::kThreadName, Track::kScopes, {})) {
    }
  }

  static Lines Steps() { return std::exchange(steps_taken, {}); }
  static Lines Answers() { return std::exchange(answers_sent, {}); }

  std::vector<TestBuffer::Record> Drain(RecordType type) {
    std::vector<TestBuffer::Record> records = buffer_.Drain();
    std::erase_if(records, [type](const auto& record) { return record.head.type != type; });
    return records;
  }

  TestBuffer buffer_;
  TracerRun runs_[2] = {{kFakePython, PretendToStartThread}, {kFakeCupti, PretendToStartThread}};
  Captures captures_{runs_, KeepAnswer};
  std::set<Source> hanging_;
  int64_t now_ms_ = 0;
  bool is_first_ = true;
};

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

TEST_F(CapturesTest, AnEndThatFindsNoRoomIsWrittenLaterWithItsOwnTime) {
  Record(1);
  Record(2, {{kPython, 1}});
  const planetrace_handle range = StartRange(Track::kScopes, Name::Copied("request"));
  FillBuffer();
  EndRange(range);
  Stop(2);
  Pass(1000);
  EXPECT_THAT(buffer_.NotesOf(2), ElementsAre(HasSubstr("was full at the stop")));
  const uint64_t ended_by = Ticks();
  EXPECT_THAT(Drain(RecordType::kRangeEnd), IsEmpty());
  Pass(100);
  Pass(100);
  std::vector<std::pair<RecordType, uint64_t>> ends;
  for (const TestBuffer::Record& record : buffer_.Drain()) {
    ends.emplace_back(record.head.type, record.id);
    EXPECT_LE(record.head.ticks, ended_by);
  }
  EXPECT_THAT(ends, ElementsAre(std::pair(RecordType::kRangeEnd, range),
                                std::pair(RecordType::kTracerStopped, uint64_t{3})));
  EXPECT_THAT(buffer_.NotesOf(1), IsEmpty());
}

TEST_F(CapturesTest, TooManyLostEndsAreALossForAsLongAsTheBufferLives) {
  Record(1);
  std::vector<planetrace_handle> ranges(kMaxLostEnds + 1);
  for (planetrace_handle& range : ranges) range = StartRange(Track::kScopes, {});
  FillBuffer();
  for (const planetrace_handle range : ranges) EndRange(range);
  buffer_.Drain();
  Record(2);
  EXPECT_EQ(Drain(RecordType::kRangeEnd).size(), kMaxLostEnds);
  for (const uint64_t serial : {1, 2}) {
    EXPECT_THAT(buffer_.NotesOf(serial), ElementsAre(HasSubstr("shown as open")));
  }
}

TEST_F(CapturesTest, ScopesEndAlthoughTheirThreadIdlesOrExitsWhileTheBufferIsFull) {
  Record(1);
  const auto lose_an_end = [](Track track) {
    const planetrace_handle scope = Begin(track, Name::Copied("work"));
    FillBuffer();
    End(track, scope);
  };
  const auto gaps_once_there_is_room = [this] {
    EXPECT_THAT(Drain(RecordType::kGap), IsEmpty());
    Pass(100);
    std::vector<Track> tracks;
    for (const auto& gap : Drain(RecordType::kGap)) tracks.push_back(gap.head.track);
    return tracks;
  };
  std::thread(lose_an_end, Track::kNvtx).join();
  EXPECT_THAT(gaps_once_there_is_room(), ElementsAre(Track::kNvtx));

  std::latch is_idle(1);
  std::latch may_end(1);
  const std::jthread idle([&] {
    lose_an_end(Track::kScopes);
    is_idle.count_down();
    may_end.wait();
  });
  is_idle.wait();
  EXPECT_THAT(gaps_once_there_is_room(), ElementsAre(Track::kScopes));
  may_end.count_down();
}

TEST_F(CapturesTest, JoiningThePythonTracerAfterItDroppedCallsIsALoss) {
  Record(1, {{kPython, 1}});
  FillBuffer();
  Begin(Track::kPython, Name::Copied("dropped"));
  ForgetOpenScopes(Track::kPython);
  buffer_.Drain();
  Record(2, {{kPython, 1}});
  Record(3);
  for (const uint64_t serial : {1, 2}) Stop(serial);
  Record(4, {{kPython, 1}});
  EXPECT_THAT(buffer_.NotesOf(2), ElementsAre(HasSubstr("stacks may lack calls")));
  for (const uint64_t serial : {1, 3, 4}) EXPECT_THAT(buffer_.NotesOf(serial), IsEmpty());
}

TEST_F(CapturesTest, AMisnestedScopeIsALossOnlyOfTheWindowsThatHoldIt) {
  for (const uint64_t serial : {1, 2, 3}) Record(serial);
  buffer_.account(2).stop_ticks = buffer_.account(2).start_ticks.load();
  buffer_.account(3).start_ticks = UINT64_MAX;
  const planetrace_handle scope = Begin(Track::kScopes, Name::Copied("twice"));
  End(Track::kScopes, scope);
  End(Track::kScopes, scope);
  EXPECT_THAT(buffer_.NotesOf(1), ElementsAre(HasSubstr("wrong length")));
  for (const uint64_t serial : {2, 3}) EXPECT_THAT(buffer_.NotesOf(serial), IsEmpty());
}

TEST_F(CapturesTest, AThreadThatWritesSeldomTakesOnlySmallChunks) {
  Record(1);
  std::thread([] {
    const std::string name(3000, 'x');
    Emit(RecordType::kInstant, Track::kScopes, Name::Copied(name));
    std::this_thread::sleep_for(std::chrono::milliseconds(120));
    Emit(RecordType::kInstant, Track::kScopes, Name::Copied(name));
    EXPECT_EQ(this_thread->capacity, abi::kSmallChunkBytes);
  }).join();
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

TEST_F(CapturesTest, EventsOfTheApiCarryTheirLevel) {
  Record(1, {{kLevel, 3}});
  planetrace_site site = {"site", 3, 0};
  for (int i = 0; i < 2; ++i) planetrace_end(planetrace_begin(&site));
  planetrace_end(planetrace_begin_named(2, "named", 5, nullptr, 0));
  planetrace_range_end(planetrace_range_start(3, "range", 5, nullptr, 0));
  planetrace_instant(1, "instant", 7, nullptr, 0);
  planetrace_counter(2, "counter", 7, 1);
  StartRange(Track::kTorch, Name::Interned("operator"));
  Lines events;
  for (const TestBuffer::Record& record : buffer_.Drain()) {
    if (record.name.empty() || record.head.type == RecordType::kThreadName) continue;
    events.push_back(record.name + " " + std::to_string(record.level));
    EXPECT_EQ(record.head.track, record.name == "operator" ? Track::kTorch : Track::kScopes);
  }
  EXPECT_THAT(events, ElementsAre("site 3", "site 3", "named 2", "range 3", "instant 1",
                                  "counter 2", "operator 0"));
}

TEST_F(CapturesTest, AnEventThatInterruptsAnotherIsADropOfItsOwnLevel) {
  Record(1, {{kLevel, 1}});
  Record(2, {{kLevel, 2}});
  {
    const Writer interrupted;
    planetrace_instant(2, "in a handler", 12, nullptr, 0);
  }
  EXPECT_EQ(buffer_.account(1).dropped, 0);
  EXPECT_EQ(buffer_.account(2).dropped, 1);
}

TEST_F(CapturesTest, AWriterThatFindsNoChunkWakesTheDaemon) {
  Record(1);
  while (Emit(RecordType::kInstant, Track::kScopes, {})) {
  }
  std::atomic<uint32_t>& doorbell = buffer_.header().doorbell;
  doorbell = 1;
  // This is another mapping of the word than the agent's, so a private futex would never wake it.
  std::jthread daemon([&doorbell] {
    while (doorbell == 1) syscall(SYS_futex, &doorbell, FUTEX_WAIT, 1, nullptr);
  });
  std::this_thread::yield();
  Emit(RecordType::kInstant, Track::kScopes, {});
  EXPECT_EQ(doorbell, 0);
}

TEST_F(CapturesTest, EachCapturesEventsAreDeliveredOrCountedAsDropped) {
  struct Account {
    bool is_open = false;
    int level = 0;
    bool wants_python = false;
    uint64_t written = 0;
    uint64_t delivered = 0;
  };
  Account accounts[8];
  const auto for_each_wanting = [&](bool is_python, int level, auto visit) {
    for (size_t i = 0; i < std::size(accounts); ++i) {
      Account& account = accounts[i];
      if (account.is_open && (is_python ? account.wants_python : level <= account.level)) {
        visit(account, buffer_.account(i));
      }
    }
  };
  const auto deliver = [&] {
    for (const TestBuffer::Record& record : Drain(RecordType::kInstant)) {
      for_each_wanting(record.head.track == Track::kPython, record.level,
                       [&](Account& account, const abi::Header& header) {
                         account.delivered += record.head.ticks >= header.start_ticks ? 1 : 0;
                       });
    }
  };
  const std::string name(3000, 'x');
  std::mt19937 random(1);
  uint64_t all_dropped = 0;
  for (int round = 0; round < 300; ++round) {
    const uint64_t serial = random() % std::size(accounts);
    Account& account = accounts[serial];
    abi::Header& header = buffer_.account(serial);
    if (account.is_open) {
      Stop(serial);
      deliver();
      Pass(0);  // The stop may have waited for room to end the tracer's scopes.
      ASSERT_EQ(account.written, account.delivered + header.dropped) << round;
      all_dropped += header.dropped.exchange(0);
      account = {};
    } else {
      account = {true, static_cast<int>(random() % 3 + 1), random() % 2 == 0};
      Record(serial, {{kLevel, account.level}, {kPython, account.wants_python}});
    }
    for (auto left = random() % 100; left > 0; --left) {
      const int level = static_cast<int>(random() % 4);
      const bool is_python = level == 0;
      if (is_python) {
        Emit(RecordType::kInstant, Track::kPython, Name::Copied(name));
      } else {
        planetrace_instant(level, name.data(), name.size(), nullptr, 0);
      }
      for_each_wanting(is_python, level, [](Account& open, auto& /*header*/) { ++open.written; });
    }
  }
  EXPECT_GT(all_dropped, 1000);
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
}  // namespace planetrace::agent
