// What a job's threads write into the buffer, and what each capture is told when it is full.
#include "tracer/agent/events.h"

#include <linux/futex.h>

#include <latch>
#include <random>
#include <thread>

#include "tests/tracer/captures_fixture.h"
#include "tracer/agent/lost_ends.h"

namespace planetrace::agent::captures_test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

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

}  // namespace
}  // namespace planetrace::agent::captures_test
