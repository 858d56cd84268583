#include "tracer/agent/name_rotation.h"

#include <gtest/gtest.h>

#include <optional>
#include <thread>

#include "tests/tracer/test_buffer.h"
#include "tracer/agent/events.h"

namespace planetrace::agent {
namespace {

class NameRotationTest : public testing::Test {
 protected:
  NameRotationTest() { OpenRegion(region_); }
  ~NameRotationTest() override { CloseRegion(region_); }

  // Each call is a second after the last.
  void Advance() { rotation_.Advance(region_, now_ms_ += 1000); }
  uint32_t Period() const { return region_.PeriodOf(region_.epoch()); }

  uint32_t HalfOf(uint32_t name_id) const {
    return name_id * abi::kNameAlignment / (buffer_.layout().names_bytes / 2);
  }

  void FillHalf() {
    while (Writer().InternName("filler " + std::to_string(++fillers_)) != 0) {
    }
  }

  TestBuffer buffer_{4 << 20};
  Region& region_ = *Region::Map(buffer_.fd(), {.buffer_bytes = 4 << 20});
  NameRotation rotation_;
  int64_t now_ms_ = 0;
  int fillers_ = 0;
};

TEST_F(NameRotationTest, AHalfIsReusedOnlyOnceTheDaemonHasReleasedIt) {
  Advance();
  EXPECT_EQ(Period(), 0);
  FillHalf();
  Advance();
  EXPECT_EQ(Period(), 1);
  buffer_.header().doorbell = 1;
  Advance();
  EXPECT_EQ(buffer_.header().names_retired, 1);
  EXPECT_EQ(buffer_.header().doorbell, 0);

  FillHalf();
  Advance();
  EXPECT_EQ(Period(), 1);
  Emit(abi::RecordType::kInstant, Track::kScopes, Name::Interned("with no room for it"));
  const TestBuffer::Record copied = buffer_.Drain().back();
  EXPECT_EQ(copied.name, "with no room for it");
  EXPECT_EQ(copied.name_id, 0);

  buffer_.header().names_released = 1;
  Advance();
  EXPECT_EQ(Period(), 2);
  Emit(abi::RecordType::kInstant, Track::kScopes, Name::Interned("filler 1"));
  const TestBuffer::Record interned = buffer_.Drain().back();
  EXPECT_EQ(interned.name, "filler 1");
  EXPECT_EQ(interned.name_id, 1);
}

TEST_F(NameRotationTest, AWriterInMidRecordHoldsItsPeriod) {
  FillHalf();
  std::optional<Writer> writer(std::in_place);
  Advance();
  Advance();
  EXPECT_EQ(Period(), 1);
  EXPECT_EQ(buffer_.header().names_retired, 0);
  EXPECT_EQ(writer->InternName("filler 1"), 1);
  writer.reset();
  Advance();
  EXPECT_EQ(buffer_.header().names_retired, 1);
}

TEST_F(NameRotationTest, AStaticSiteMovesToEachNewPeriod) {
  planetrace_site site = {"site", PLANETRACE_LEVEL_NORMAL, 0};
  for (uint32_t period = 0; period < 5; ++period) {
    for (int i = 0; i < 2; ++i) End(Track::kScopes, BeginSite(site));
    const std::vector<TestBuffer::Record> records = buffer_.Drain();
    ASSERT_EQ(records.size(), 4);
    for (const TestBuffer::Record& begin : {records[0], records[2]}) {
      EXPECT_EQ(begin.name, "site");
      EXPECT_EQ(HalfOf(begin.name_id), period % 2);
    }
    FillHalf();
    Advance();
    Advance();
    buffer_.header().names_released = period + 1;
  }
}

// Each event holds the number that its name is made of, so the reader can tell a wrong name.
TEST_F(NameRotationTest, NamesStayRightOverManyPeriodsWhileThreadsWrite) {
  constexpr uint32_t kPeriods = 40;
  const auto name_of = [](uint64_t number) {
    return std::to_string(number) + std::string(200, '.');
  };
  const std::string shared_name = name_of(0);
  uint64_t shared_cache = 0;
  std::atomic<uint64_t> next_number = 1;
  std::atomic<uint64_t> read_up_to = 0;
  std::vector<std::jthread> threads(3);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        // Threads that ran far ahead would only fill the buffer.
        if (next_number > read_up_to + 300) {
          std::this_thread::yield();
          continue;
        }
        const uint64_t number = next_number++;
        Emit(abi::RecordType::kInstant, Track::kScopes, Name::Interned(name_of(number)), number);
        Emit(abi::RecordType::kInstant, Track::kScopes,
             Name::Cached(shared_name.c_str(), shared_cache));
      }
    });
  }

  size_t with_ids = 0;
  for (uint32_t released = 0; released < kPeriods;) {
    read_up_to = next_number.load();
    rotation_.Advance(region_, abi::ReadClockNs(CLOCK_MONOTONIC) / 100'000);
    const uint32_t retired = buffer_.header().names_retired;
    for (const TestBuffer::Record& record : buffer_.Drain()) {
      if (record.head.type != abi::RecordType::kInstant) continue;
      ASSERT_EQ(record.name, name_of(record.id));
      with_ids += record.name_id != 0 ? 1 : 0;
    }
    if (retired == released) continue;
    // Any record that still came with an id of that period would now have a wrong name.
    const size_t half_bytes = buffer_.layout().names_bytes / 2;
    memset(buffer_.names() + released % 2 * half_bytes, 0, half_bytes);
    buffer_.header().names_released = ++released;
  }
  EXPECT_GT(with_ids, kPeriods * 400);
}

}  // namespace
}  // namespace planetrace::agent
