#include "server/capture/coordinator.h"

#include <gmock/gmock.h>

#include <random>

#include "tests/server/coordinator_fixture.h"

namespace planetrace {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST_F(CoordinatorTest, CapturesOverlapAndOneThatIsCancelledDisturbsNoOther) {
  ScriptedAgent& job = StartJob();
  const std::string first = Begin();
  Mark(job, "a");
  const std::string cancelled = Begin();
  const std::string second = Begin();
  EXPECT_EQ(coordinator_->totals().captures_running, 3);
  Mark(job, "b");
  Release(cancelled);
  Mark(job, "c");
  EXPECT_EQ(End(first).status(), "complete");
  EXPECT_TRUE(HasSign());
  Mark(job, "d");
  EXPECT_EQ(End(second).status(), "complete");

  EXPECT_THAT(RowsOf(first), ElementsAre("a 10-10", "b 30-30", "c 50-50"));
  EXPECT_THAT(RowsOf(second), ElementsAre("b 10-10", "c 30-30", "d 51-51"));
  EXPECT_TRUE(absl::IsNotFound(coordinator_->Find({}, cancelled).status()));
  EXPECT_FALSE(job.has_buffer() || HasSign());
}

TEST_F(CoordinatorTest, EachCaptureHasItsOwnFilterAlsoForLatecomers) {
  v1::PrepareRequest rank_1;
  rank_1.mutable_filter()->add_ranks(1);
  ScriptedAgent& early = StartJob({.rank = 0});
  const std::string all = Begin();
  const std::string filtered = Begin(rank_1);
  ScriptedAgent& late = StartJob();
  Mark(early, "early");
  Mark(late, "before its rank");
  late.SayHello(1);
  Mark(late, "with its rank");
  EXPECT_EQ(End(all).processes_size(), 2);
  EXPECT_EQ(End(filtered).processes_size(), 1);
  EXPECT_EQ(RowsOf(all).size(), 3);
  EXPECT_THAT(RowsOf(filtered), testing::Contains("with its rank 50-50"));
  EXPECT_THAT(RowsOf(filtered), testing::Not(testing::Contains(HasSubstr("early"))));
}

TEST_F(CoordinatorTest, TheLimitIsForEachUserAndCountsOnlyCapturesThatRun) {
  const Caller user{.only_uid = 1000};
  ScriptedAgent& job = StartJob({.uid = 1000});
  std::vector<std::string> ids;
  for (const Caller& caller : {user, Caller()}) {
    for (int i = 0; i < Coordinator::kMaxCapturesPerUser; ++i) ids.push_back(Begin({}, caller));
    EXPECT_TRUE(absl::IsResourceExhausted(Prepare({}, caller).status()));
  }
  EXPECT_TRUE(Prepare({}, {.only_uid = 1001}).ok());
  Mark(job, "event");
  for (const std::string& id : ids) EXPECT_EQ(End(id).processes(0).events(), 1);
  EXPECT_TRUE(Prepare({}, user).ok());
}

TEST_F(CoordinatorTest, UsersSeeOnlyTheirOwnProcessesAndCaptures) {
  const Caller owner{.only_uid = 1000};
  const Caller stranger{.only_uid = 1001};
  StartJob({.uid = 1000});
  v1::PrepareRequest request;
  request.set_owner("user@laptop");
  const std::string id = Begin(request, owner);
  EXPECT_THAT(coordinator_->ListProcesses(owner, {})->host().notes(),
              ElementsAre("user@laptop is capturing gpu01 until they stop"));
  EXPECT_THAT(coordinator_->ListProcesses(stranger, {})->host().notes(),
              ElementsAre(HasSubstr("no process is connected")));
  EXPECT_TRUE(absl::IsNotFound(coordinator_->Find(stranger, id).status()));
  EXPECT_EQ(End(Begin({}, stranger)).processes_size(), 0);
}

TEST_F(CoordinatorTest, ASessionJoinsADaemonOnce) {
  v1::PrepareRequest request;
  request.set_session_id("one");
  Begin(request);
  Begin();
  EXPECT_TRUE(absl::IsAlreadyExists(Prepare(request).status()));
}

TEST_F(CoordinatorTest, ACaptureWhoseClientIsGoneEndsAloneAndWaitsForFetch) {
  ScriptedAgent& job = StartJob();
  const std::string forsaken = Begin();
  const std::string watched = Begin();
  Mark(job, "before");
  for (int second = 0; second < 40; ++second, Find(watched)) Pass(1000);
  Mark(job, "after");
  EXPECT_EQ(End(watched).status(), "complete");
  EXPECT_EQ(RowsOf(watched).size(), 2);
  EXPECT_THAT(Find(forsaken)->Report().host().reason(), HasSubstr("its client was gone"));

  Restart();
  EXPECT_FALSE(Find(forsaken)->has_clock());
  EXPECT_THAT(RowsOf(forsaken), ElementsAre("before 10-10"));
  simulation_.RunFor(absl::Minutes(62));
  EXPECT_TRUE(absl::IsNotFound(coordinator_->Find({}, forsaken).status()));
}

TEST_F(CoordinatorTest, ACaptureThatWaitsForItsWindowBlocksNobody) {
  ScriptedAgent& job = StartJob();
  const std::string waiting = *Prepare();
  const int64_t start_ns = Find(waiting)->NowNs() + 20'000 * kNsPerMs;
  ASSERT_TRUE(Find(waiting)->Start(start_ns, start_ns + 100 * kNsPerMs).ok());
  const std::string meanwhile = Begin();
  Mark(job, "meanwhile");
  EXPECT_EQ(End(meanwhile).status(), "complete");
  simulation_.RunFor(absl::Nanoseconds(start_ns - Find(waiting)->NowNs()));
  Mark(job, "in its window");
  Pass(100);
  EXPECT_THAT(RowsOf(waiting), ElementsAre("in its window 10-10"));
}

TEST_F(CoordinatorTest, AClientThatStallsCannotFillTheSpoolForTheOthers) {
  ScriptedAgent& job = StartJob();
  const std::string stalled = Begin();
  const std::string read = Begin();
  std::mt19937_64 random(1);
  for (int round = 0; round < 300; ++round) {
    for (int i = 0; i < 100; ++i) job.Write(abi::RecordType::kInstant, absl::StrCat(random()));
    Pass(500);
    Find(stalled);
    Release(read, Find(read)->Report().spool_bytes());
  }
  if (absl::IsOutOfRange(Find(read)->Read(0, 1, absl::ZeroDuration()).status())) {
    EXPECT_EQ(End(read).status(), "complete");
  } else {
    GTEST_SKIP() << "this file system cannot free part of a file";
  }
  const v1::Process process = End(stalled).processes(0);
  EXPECT_THAT(process.reason(), HasSubstr("spool reached its limit"));
  EXPECT_EQ(process.events() + process.dropped(), 300 * 100);
}

TEST_F(CoordinatorTest, EachCaptureKeepsTheWallClockThatItBeganWith) {
  ScriptedAgent& job = StartJob();
  const std::string before = Begin();
  simulation_.wall_step_ns = 3'600'000 * kNsPerMs;
  const std::string after = Begin();
  EXPECT_EQ(Find(after)->NowNs(), simulation_.WallNs());
  EXPECT_EQ(Find(before)->NowNs(), simulation_.WallNs() - simulation_.wall_step_ns);
  Mark(job, "event");
  Pass(600);
  for (const std::string& id : {before, after}) {
    End(id);
    EXPECT_THAT(RowsOf(id), ElementsAre("event 10-10"));
  }
}

TEST_F(CoordinatorTest, ShutdownEndsEveryCaptureWithItsEvents) {
  ScriptedAgent& job = StartJob();
  const std::string ids[] = {Begin(), Begin()};
  Mark(job, "event");
  coordinator_->Shutdown();
  for (const std::string& id : ids) {
    EXPECT_THAT(Find(id)->Report().host().reason(), HasSubstr("told to stop"));
    EXPECT_THAT(RowsOf(id), ElementsAre("event 10-10"));
  }
  EXPECT_TRUE(absl::IsUnavailable(Prepare().status()));
}

}  // namespace
}  // namespace planetrace
