// How subscriptions begin and end, and whose the losses are.
#include "tests/server/recording_fixture.h"

namespace planetrace {
namespace {

using abi::RecordType;
using testing::ElementsAre;
using testing::HasSubstr;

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

}  // namespace
}  // namespace planetrace
