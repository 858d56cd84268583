#include "tracer/nccl/open_collectives.h"

#include <gtest/gtest.h>

#include <random>
#include <thread>

#include "tests/tracer/test_buffer.h"
#include "tracer/abi/gpu_records.h"
#include "tracer/agent/events.h"

namespace planetrace::agent {
namespace {

using abi::CollectiveEnd;

class OpenCollectivesTest : public testing::Test {
 protected:
  using Ends = std::multimap<uint64_t, CollectiveEnd>;  // By the collective's number.

  OpenCollectivesTest() { OpenRegion(region_); }
  ~OpenCollectivesTest() override {
    buffer_.Drain();
    ReleaseCommunicator(*communicator_);
    CloseRegion(region_);
  }

  uint64_t Open(uint8_t channels) { return OpenCollective(*communicator_, ++kernels_, channels); }

  static void RunChannel(uint64_t collective) {
    OnChannelStart(collective);
    OnChannelStop(collective);
  }

  Ends NewEnds() {
    Ends ends;
    for (const TestBuffer::Record& record : buffer_.Drain()) {
      if (record.head.type != abi::RecordType::kRangeEnd) continue;
      ends.emplace(record.id ^ abi::kCollectiveRangeBit, CollectiveEnd{record.head.depth});
      last_end_ticks_ = record.head.ticks;
    }
    return ends;
  }

  static inline uint64_t kernels_ = 0;
  TestBuffer buffer_;
  Region& region_ = *Region::Map(buffer_.fd(), {.buffer_bytes = abi::kMinBufferBytes});
  CommunicatorProgress* communicator_ = FollowCommunicator();
  uint64_t last_end_ticks_ = 0;
};

TEST_F(OpenCollectivesTest, EachEndsOnceAtItsLastChannelWhateverComesLate) {
  struct Running {
    uint64_t number;
    int to_start;
    int to_stop;
  };
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp)
  std::vector<Running> running;
  std::vector<uint64_t> ended;
  // Enough for every slot of the table to be used again.
  while (ended.size() < 5000) {
    if (running.size() < 4) {
      const auto channels = static_cast<uint8_t>(1 + random() % 3);
      running.push_back({Open(channels), channels, channels});
    }
    if (!ended.empty()) RunChannel(ended[random() % ended.size()]);
    const auto one = running.begin() + static_cast<ptrdiff_t>(random() % running.size());
    if (one->to_start == one->to_stop || (one->to_start > 0 && random() % 2 == 0)) {
      OnChannelStart(one->number);
      --one->to_start;
    } else {
      OnChannelStop(one->number);
      --one->to_stop;
    }
    Ends expected;
    if (one->to_stop == 0) {
      expected.emplace(one->number, CollectiveEnd::kFinished);
      ended.push_back(one->number);
      running.erase(one);
    }
    ASSERT_EQ(NewEnds(), expected);
  }
}

TEST_F(OpenCollectivesTest, AFullTablePromisesNoEndAndKeepsThoseItHolds) {
  const uint64_t oldest = Open(1);
  int count = 1;
  while (Open(1) != 0) ++count;
  EXPECT_EQ(count, 4096);
  RunChannel(oldest);
  EXPECT_EQ(NewEnds(), (Ends{{oldest, CollectiveEnd::kFinished}}));
}

TEST_F(OpenCollectivesTest, OneThatWaitsInAFusedKernelStaysOpen) {
  const uint64_t first = OpenCollective(*communicator_, ++kernels_, 1);
  const uint64_t second = OpenCollective(*communicator_, kernels_, 2);
  OnChannelStart(first);
  RunChannel(second);
  for (int i = 0; i < 3; ++i) EXPECT_FALSE(SettleCollectives());
  EXPECT_EQ(NewEnds(), Ends());
}

TEST_F(OpenCollectivesTest, AnEndThatIsAboutToBeWrittenIsNoLoss) {
  // With no channels it is from the start as any other is just after its last channel has stopped.
  const uint64_t collective = Open(0);
  EXPECT_FALSE(HasUnwrittenCollectiveEnds());
  SettleCollectives();
  EXPECT_EQ(NewEnds(), (Ends{{collective, CollectiveEnd::kUntimed}}));
}

TEST_F(OpenCollectivesTest, AnEndThatFindsTheBufferFullIsWrittenLaterWithItsOwnTime) {
  const uint64_t collective = Open(1);
  while (Emit(abi::RecordType::kInstant, Track::kScopes, Name::Copied(""))) {
  }
  std::thread(RunChannel, collective).join();
  const uint64_t ended_by_ticks = Ticks();
  EXPECT_TRUE(HasUnwrittenCollectiveEnds());
  EXPECT_EQ(NewEnds(), Ends());

  SettleCollectives();
  EXPECT_FALSE(HasUnwrittenCollectiveEnds());
  EXPECT_EQ(NewEnds(), (Ends{{collective, CollectiveEnd::kFinished}}));
  EXPECT_LE(last_end_ticks_, ended_by_ticks);
}

}  // namespace
}  // namespace planetrace::agent
