#include <random>

#include "tests/server/coordinator_fixture.h"

namespace planetrace {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::UnorderedElementsAre;

class HistoryTest : public CoordinatorTest {
 protected:
  HistoryTest()
      : CoordinatorTest(
            {.length = absl::Minutes(1), .max_bytes = 128 << 10, .has_counters = false}) {}

  // The window opens `last_ms` ago, and closes `more_ms` from now.
  std::string Recall(int64_t last_ms, int64_t more_ms = 0, const Caller& caller = {}) {
    v1::PrepareRequest request;
    request.set_history_ns(last_ms * kNsPerMs);
    request.set_duration_ns(more_ms * kNsPerMs);
    request.set_lease_ns(absl::ToInt64Nanoseconds(absl::Hours(1)));
    std::string id = Prepare(request, caller).value();
    const int64_t now_ns = Find(id)->NowNs();
    EXPECT_TRUE(Find(id)->Start(now_ns - last_ms * kNsPerMs, now_ns + more_ms * kNsPerMs).ok());
    if (more_ms == 0) Pass(1);
    return id;
  }
  v1::Host HostOf(const std::string& id) {
    EXPECT_TRUE(Find(id)->Report().finished());
    return Find(id)->Report().host();
  }
  // The warnings that doctor has for that job, a line for each.
  std::string DiagnosisOf(ScriptedAgent& job) {
    job.SendFindings();
    v1::ListProcessesRequest request;
    request.set_diagnose(true);
    request.mutable_filter()->add_pids(job.agent->Describe().pid());
    const v1::ListProcessesResponse response = coordinator_->ListProcesses({}, request).value();
    std::string lines;
    for (const v1::Finding& finding : response.findings()) {
      if (finding.level() != v1::Finding::WARNING || finding.process_id() == 0) continue;
      absl::StrAppend(&lines, finding.text(), "\n");
    }
    return lines;
  }
  void Put(ScriptedAgent& job, const std::string& name) {
    job.Write(abi::RecordType::kInstant, name);
  }
  static int UsableChunks(const ScriptedAgent& job) {
    const std::span chunks(abi::Layout::ChunkHeadersOf(&job.header()), kLargest.chunks);
    return static_cast<int>(std::ranges::count_if(
        chunks, [](const auto& chunk) { return chunk.state != abi::ChunkState::kClaimed; }));
  }

  static constexpr abi::Layout kLargest{abi::kMaxBufferBytes};
};

TEST_F(CoordinatorTest, WithNoHistoryTheMessageNamesTheFlag) {
  v1::PrepareRequest request;
  request.set_history_ns(1);
  EXPECT_THAT(Prepare(request).status().ToString(), HasSubstr("--history"));
}

TEST_F(HistoryTest, ThePastIsCutToTheWindowAndHasWhatIsStillOpen) {
  ScriptedAgent& job = StartJob();
  Put(job, "too early");
  job.Write(abi::RecordType::kWideBegin, "open");
  job.Write(abi::RecordType::kWideBegin, "crosses", {.depth = 1});
  Pass(20'000);
  job.Write(abi::RecordType::kWideEnd, "", {.depth = 1});
  Pass(9990);
  Put(job, "not stored yet");
  Pass(10);
  const std::string id = Recall(15'000);
  EXPECT_THAT(RowsOf(id),
              UnorderedElementsAre("crosses 0-5000 cut=start", "not stored yet 14990-14990",
                                   "open 0-15000 cut=start and stop"));
  EXPECT_EQ(HostOf(id).status(), "complete");
  EXPECT_EQ(HostOf(id).processes(0).events(), 3U);
  EXPECT_EQ(HostOf(id).notes_size() + HostOf(id).processes(0).notes_size(), 0);
}

TEST_F(HistoryTest, EachEventComesOnceWhereThePastMeetsTheFuture) {
  std::mt19937 random(1);
  ScriptedAgent& job = StartJob();
  for (int round = 0; round < 20; ++round) {
    Pass(10'000);
    std::vector<std::string> expected;
    std::string id;
    const int begins_at = static_cast<int>(random() % 20);
    for (int i = 0; i < 20; ++i) {
      if (i == begins_at) id = Recall(9000, 9000);
      Put(job, expected.emplace_back(absl::StrCat(i)));
      Pass(static_cast<int64_t>(random() % 400));
    }
    Pass(10'000);
    std::vector<std::string> names = RowsOf(id);
    for (std::string& name : names) name.resize(name.find(' '));
    EXPECT_THAT(names, testing::UnorderedElementsAreArray(expected));
    EXPECT_EQ(HostOf(id).processes(0).events(), expected.size());
    Release(id);
  }
}

TEST_F(HistoryTest, ItOutlivesAProcessAndKeepsOneThatWasKilledForADay) {
  ScriptedAgent& finished = StartJob({.rank = 0});
  ScriptedAgent& killed = StartJob({.rank = 1});
  Pass(1000);
  Put(finished, "done");
  Put(killed, "last words");
  finished.account(0).exited = 1;
  finished.Leave();
  killed.Leave();
  Pass(5000);
  EXPECT_THAT(RowsOf(Recall(6000)), UnorderedElementsAre("done 1000-1000", "last words 1000-1000"));

  Pass(3'600'000);
  const std::string id = Recall(2 * 3'600'000);
  EXPECT_THAT(RowsOf(id), ElementsAre(HasSubstr("last words")));
  ASSERT_EQ(HostOf(id).processes_size(), 1);
  EXPECT_EQ(HostOf(id).processes(0).rank(), 1);
  EXPECT_THAT(HostOf(id).processes(0).reason(), HasSubstr("killed"));
  Pass(int64_t{24} * 3'600'000);
  EXPECT_EQ(coordinator_->totals().history_bytes, 0U);
}

TEST_F(HistoryTest, AProcessThatEndsWhileTheCaptureIsPreparedIsInIt) {
  ScriptedAgent& job = StartJob();
  Pass(1000);
  Put(job, "a");
  v1::PrepareRequest request;
  request.set_history_ns(1000 * kNsPerMs);
  const std::string id = Prepare(request).value();
  job.account(0).exited = 1;
  job.Leave();
  Pass(10);
  const int64_t now_ns = Find(id)->NowNs();
  ASSERT_TRUE(Find(id)->Start(now_ns - 1000 * kNsPerMs, now_ns).ok());
  Pass(10);
  EXPECT_THAT(RowsOf(id), ElementsAre("a 990-990"));
  EXPECT_EQ(HostOf(id).status(), "complete");
}

TEST_F(HistoryTest, ACallerGetsOnlyTheirOwnPastAlsoOfEndedProcesses) {
  for (const uid_t uid : {1000, 2000}) {
    Put(StartJob({.uid = uid}), absl::StrCat("alive ", uid));
    Put(StartJob({.uid = uid}), absl::StrCat("ended ", uid));
    jobs_.back().Leave();
  }
  Pass(2000);
  const std::string id = Recall(5000, 0, {.only_uid = 2000});
  EXPECT_THAT(RowsOf(id), UnorderedElementsAre(HasSubstr("alive 2000"), HasSubstr("ended 2000")));
  EXPECT_EQ(HostOf(id).processes_size(), 2);
}

TEST_F(HistoryTest, AskingForMoreThanIsKeptSaysWhy) {
  StartJob();
  Pass(10'000);
  EXPECT_THAT(HostOf(Recall(30'000)).notes(), Contains(HasSubstr("when its daemon started")));
  Pass(100'000);
  EXPECT_THAT(HostOf(Recall(90'000)).notes(), Contains(HasSubstr("--history 1m")));
}

TEST_F(HistoryTest, ABusyProcessShortensOnlyItsOwnPast) {
  std::mt19937 random(1);
  ScriptedAgent& quiet = StartJob();
  ScriptedAgent& busy = StartJob();
  Put(quiet, "kept");
  for (int i = 0; i < 20'000; ++i) {
    Put(busy, absl::StrCat(random(), random()));
    Pass(1);
  }
  EXPECT_LE(coordinator_->totals().history_bytes, history_.max_bytes);
  const std::string id = Recall(30'000);
  EXPECT_THAT(RowsOf(id), Contains(HasSubstr("kept")));
  EXPECT_EQ(HostOf(id).processes(0).status(), "complete");
  EXPECT_THAT(HostOf(id).processes(1).reason(), HasSubstr("--history-size"));
  EXPECT_THAT(DiagnosisOf(busy), HasSubstr("raise the daemon's --history-size"));
  EXPECT_THAT(DiagnosisOf(quiet), Not(HasSubstr("history")));
}

TEST_F(HistoryTest, DropsCountOnlyInWindowsThatHoldThem) {
  ScriptedAgent& job = StartJob();
  Pass(5000);
  job.account(0).dropped = 7;
  Pass(20'000);
  Put(job, "a");
  EXPECT_EQ(HostOf(Recall(10'000)).status(), "complete");
  const v1::Process process = HostOf(Recall(24'000)).processes(0);
  EXPECT_EQ(process.dropped(), 7U);
  EXPECT_EQ(process.status(), "partial");
  EXPECT_THAT(DiagnosisOf(job), HasSubstr("7 events dropped: give the daemon more CPU"));
  Pass(60'000);
  EXPECT_THAT(DiagnosisOf(job), Not(HasSubstr("dropped")));
}

TEST_F(HistoryTest, ItGoesOnAfterTheAgentHasStoppedAndShowsTheGap) {
  ScriptedAgent& job = StartJob();
  Pass(5000);
  job.StopByItself();
  Pass(20'000);
  Put(job, "again");
  Pass(10);
  const std::string id = Recall(10'000);
  EXPECT_THAT(RowsOf(id), ElementsAre(HasSubstr("again")));
  EXPECT_EQ(HostOf(id).status(), "complete");
  EXPECT_THAT(HostOf(Recall(24'000)).processes(0).reason(), HasSubstr("could not record"));
  EXPECT_THAT(DiagnosisOf(job), HasSubstr("could not record"));
}

TEST_F(HistoryTest, AnOldAgentIsLeftFreeForCaptures) {
  ScriptedAgent& job = StartJob({.accounts = 0});
  Pass(5000);
  EXPECT_FALSE(job.has_buffer());
  EXPECT_THAT(HostOf(Recall(1000)).processes(0).reason(), HasSubstr("too old for the history"));
  EXPECT_THAT(DiagnosisOf(job), HasSubstr("too old for the history: restart the job"));
  EXPECT_THAT(DiagnosisOf(job), HasSubstr("has to be read from outside"));
}

TEST_F(HistoryTest, TheBufferGrowsForACaptureAndShrinksAfterIt) {
  ScriptedAgent& job = StartJob();
  const int small = UsableChunks(job);
  EXPECT_EQ(small, abi::Layout(1 << 20).chunks);
  v1::PrepareRequest request;
  request.mutable_options()->set_no_counters(true);
  const std::string id = coordinator_->Prepare({}, request, [] { return false; })->capture_id();
  ASSERT_TRUE(Find(id)->Start(0, 0).ok());
  EXPECT_EQ(UsableChunks(job), kLargest.chunks);
  Mark(job, "a");
  EXPECT_EQ(End(id).status(), "complete");
  EXPECT_EQ(UsableChunks(job), small);
}

TEST_F(HistoryTest, ItsSizeStaysFlatForAWeekOfProcessesThatComeAndGo) {
  constexpr int kMinutes = 7 * 24 * 60;
  ScriptedAgent& rank = StartJob();
  uint64_t most_on_first_day = 0;
  for (int minute = 0; minute < kMinutes; ++minute) {
    Put(rank, absl::StrCat("step ", minute));
    if (minute % 60 == 0) {
      ScriptedAgent& worker = StartJob();
      Put(worker, "load");
      worker.account(0).exited = 1;
      worker.Leave();
      Pass(10);
      worker.is_frozen = true;
    }
    // The clock runs on between steps, as on a machine that is far too busy.
    simulation_.Sleep(absl::Seconds(59));
    Pass(1000);
    const uint64_t bytes = coordinator_->totals().history_bytes;
    if (minute < kMinutes / 7) most_on_first_day = std::max(most_on_first_day, bytes);
    ASSERT_LE(bytes, most_on_first_day + most_on_first_day / 10) << minute;
  }
  const std::string id = Recall(60'500);
  EXPECT_THAT(RowsOf(id), ElementsAre(HasSubstr(absl::StrCat("step ", kMinutes - 1))));
  EXPECT_EQ(HostOf(id).processes_size(), 1);
}

}  // namespace
}  // namespace planetrace
