// Whole captures of scripted daemons, in simulated time.

#include "client/capture/cluster_capture.h"

#include <gmock/gmock.h>

#include "client/capture/fetch.h"
#include "tests/client/capture/scripted_link.h"

namespace planetrace {
namespace {

class ClusterCaptureTest : public testing::Test, public CaptureObserver {
 protected:
  Action OnTick(const State& state) override {
    return state.phase == stop_phase_ ? Action::kStop : Action::kContinue;
  }

  absl::StatusOr<v1::Manifest> Capture() {
    for (ScriptedHost& host : hosts_) {
      host.Record();
      linked_.push_back({{.address = host.name + ":7431"},
                         std::make_unique<ScriptedLink>(host, time_, hosts_.data())});
    }
    return CaptureCluster(plan_, linked_, *SessionFolder::Create(session_), *this, time_);
  }

  SimulatedTime time_;
  std::vector<ScriptedHost> hosts_ = {{.name = "a", .clock_offset_ns = 7'000'000'000},
                                      {.name = "b", .clock_offset_ns = -3'000'000'000},
                                      {.name = "c"}};
  std::vector<LinkedHost> linked_;
  ClusterPlan plan_{.duration = absl::Seconds(1)};
  std::optional<Phase> stop_phase_;
  TemporaryFolder folder_ = *TemporaryFolder::Create();
  std::filesystem::path session_ = folder_.path() / "session";
};

TEST_F(ClusterCaptureTest, AllHostsGetOneWindowWhetherOrNotTheyReachTheReference) {
  hosts_[0].answers_peers = true;
  hosts_[2].peer_status = absl::DeadlineExceededError("no answer over UDP");
  const v1::Manifest manifest = *Capture();
  EXPECT_EQ(ExitCodeOf(manifest), kExitComplete);
  EXPECT_EQ(manifest.hosts(0).clock().method(), "reference");
  EXPECT_EQ(manifest.hosts(1).clock().method(), "peer");
  EXPECT_EQ(manifest.hosts(2).clock().method(), "client");
  EXPECT_THAT(manifest.hosts(2).notes(), testing::ElementsAre(testing::HasSubstr("over UDP")));
  for (const ScriptedHost& host : hosts_) {
    EXPECT_LT(std::abs(host.start_ns - host.ClockAt(manifest.start_ns())), 1000) << host.name;
    EXPECT_LT(std::abs(host.stop_ns - host.ClockAt(manifest.stop_ns())), 1000) << host.name;
    EXPECT_TRUE(host.is_released);
  }
}

TEST_F(ClusterCaptureTest, ADuplicateIsLeftOutAndARefusalCostsOnlyThatHost) {
  hosts_[0].prepare_status = absl::AlreadyExistsError("named twice");
  hosts_[1].prepare_status = absl::ResourceExhaustedError("too many captures");
  const v1::Manifest manifest = *Capture();
  EXPECT_EQ(ExitCodeOf(manifest), kExitPartial);
  ASSERT_EQ(manifest.hosts_size(), 2);
  EXPECT_EQ(manifest.hosts(0).reason(), "too many captures");
  EXPECT_EQ(manifest.hosts(1).status(), kComplete);
}

TEST_F(ClusterCaptureTest, IfNoHostStartsNothingIsLeftOnDisk) {
  for (ScriptedHost& host : hosts_) host.is_reachable = false;
  const v1::Manifest manifest = *Capture();
  EXPECT_EQ(ExitCodeOf(manifest), kExitFailed);
  EXPECT_EQ(manifest.start_ns(), 0);
  EXPECT_FALSE(std::filesystem::exists(session_));
}

TEST_F(ClusterCaptureTest, ADaemonThatIgnoresTheStepsIsToldToUpgradeAndReleased) {
  plan_.steps = 5;
  const v1::Manifest manifest = *Capture();
  EXPECT_EQ(ExitCodeOf(manifest), kExitFailed);
  EXPECT_THAT(manifest.hosts(0).reason(), testing::HasSubstr("too old for --steps: upgrade it"));
  EXPECT_TRUE(hosts_[0].is_released);
}

TEST_F(ClusterCaptureTest, ALaterWindowAttachesTracersOnlyShortlyBeforeIt) {
  plan_.prepare_timeout = absl::Seconds(1);
  plan_.not_before_ns = time_.NowNs() + 20'000'000'000;
  EXPECT_EQ(Capture()->start_ns(), plan_.not_before_ns);
  EXPECT_GE(hosts_[0].prepared_at_ns, plan_.not_before_ns - 5'000'000'000);
}

TEST_F(ClusterCaptureTest, AStopInTheWindowEndsItEverywhereAndLosesNothing) {
  plan_.duration = absl::Hours(1);
  stop_phase_ = Phase::kRecording;
  const v1::Manifest manifest = *Capture();
  EXPECT_EQ(ExitCodeOf(manifest), kExitComplete);
  EXPECT_LT(manifest.stop_ns() - manifest.start_ns(), 100'000'000);
  for (const ScriptedHost& host : hosts_) EXPECT_EQ(host.stop_ns, host.ClockAt(manifest.stop_ns()));
}

TEST_F(ClusterCaptureTest, AStopBeforeTheWindowReleasesEveryHost) {
  stop_phase_ = Phase::kPreparing;
  EXPECT_TRUE(absl::IsCancelled(Capture().status()));
  EXPECT_FALSE(std::filesystem::exists(session_));
  for (const ScriptedHost& host : hosts_) EXPECT_TRUE(host.is_released);
}

TEST_F(ClusterCaptureTest, AHungHostHoldsUpNeitherTheWindowNorTheEnd) {
  hosts_[1].silent_until_ns = kNoDeadline;
  const v1::Manifest manifest = *Capture();
  EXPECT_LT(manifest.start_ns() - SimulatedTime::kEpochNs, 2'500'000'000);
  EXPECT_LT(time_.NowNs() - manifest.stop_ns(), 200'000'000);
  EXPECT_EQ(manifest.hosts(0).status(), kComplete);
  EXPECT_EQ(manifest.hosts(1).status(), kFailed);
  EXPECT_EQ(manifest.hosts(1).reason(), "no answer");
}

TEST_F(ClusterCaptureTest, ARefusedConnectionCostsNoTime) {
  hosts_[1].is_reachable = false;
  EXPECT_LT(Capture()->start_ns() - SimulatedTime::kEpochNs, 100'000'000);
}

TEST_F(ClusterCaptureTest, AHostThatAnswersWhileItAttachesIsWaitedFor) {
  hosts_[1].attach_time = absl::Seconds(9);
  const v1::Manifest manifest = *Capture();
  EXPECT_EQ(ExitCodeOf(manifest), kExitComplete);
  EXPECT_GT(manifest.start_ns(), hosts_[1].prepared_at_ns);
}

TEST_F(ClusterCaptureTest, WithNoOtherToGoOnWithASilentHostGetsTheWholeTimeout) {
  for (ScriptedHost& host : hosts_) host.silent_until_ns = time_.NsAfter(absl::Seconds(11));
  const v1::Manifest manifest = *Capture();
  EXPECT_EQ(ExitCodeOf(manifest), kExitComplete);
  EXPECT_GT(manifest.start_ns(), hosts_[1].prepared_at_ns);
}

TEST_F(ClusterCaptureTest, ALateHostJoinsTheWindowAndTheReference) {
  plan_.duration = absl::Seconds(10);
  hosts_[0].answers_peers = true;
  hosts_[1].silent_until_ns = time_.NsAfter(absl::Seconds(6));
  const v1::Manifest manifest = *Capture();
  EXPECT_LT(manifest.start_ns(), hosts_[1].prepared_at_ns);
  EXPECT_LT(std::abs(hosts_[1].start_ns - hosts_[1].ClockAt(manifest.start_ns())), 1000);
  EXPECT_EQ(manifest.hosts(1).clock().method(), "peer");
  EXPECT_TRUE(hosts_[1].is_released);
}

TEST_F(ClusterCaptureTest, ALateHostStillGivesAllOfItsPast) {
  plan_.duration.reset();
  plan_.last = absl::Minutes(10);
  for (ScriptedHost& host : hosts_) host.history_reach = absl::Minutes(1);
  hosts_[1].history_reach = absl::Minutes(15);
  hosts_[1].silent_until_ns = time_.NsAfter(absl::Seconds(11));
  const v1::Manifest manifest = *Capture();
  EXPECT_EQ(ExitCodeOf(manifest), kExitComplete);
  EXPECT_LT(manifest.stop_ns(), hosts_[1].prepared_at_ns);
  EXPECT_EQ(manifest.stop_ns() - manifest.start_ns(), 600'000'000'000);
  EXPECT_EQ(hosts_[1].start_ns, hosts_[1].ClockAt(manifest.start_ns()));
}

TEST_F(ClusterCaptureTest, ALookAtStacksNeedsNoClockAndWaitsForASlowHost) {
  plan_.options.set_only_samples(true);
  hosts_[1].silent_until_ns = time_.NsAfter(absl::Seconds(11));
  EXPECT_EQ(ExitCodeOf(*Capture()), kExitComplete);
  EXPECT_LT(hosts_[0].stop_ns, hosts_[0].ClockAt(hosts_[1].prepared_at_ns));
  for (const ScriptedHost& host : hosts_) EXPECT_EQ(host.client_probes, 0);
}

TEST_F(ClusterCaptureTest, AHurriedLookGivesUpASilentHostButNotASlowOne) {
  plan_.options.set_only_samples(true);
  plan_.awaits_silent_hosts = false;
  hosts_[1].silent_until_ns = kNoDeadline;
  hosts_[2].attach_time = absl::Seconds(4);
  const v1::Manifest manifest = *Capture();
  EXPECT_LT(time_.NowNs() - SimulatedTime::kEpochNs, 5'500'000'000);
  EXPECT_EQ(manifest.hosts(1).status(), kFailed);
  EXPECT_EQ(manifest.hosts(1).reason(), "no answer");
  EXPECT_EQ(manifest.hosts(2).status(), kComplete);
}

TEST_F(ClusterCaptureTest, AHostThatWasSilentBeforeCostsNoSecondGraceAndMayJoinLate) {
  plan_.last = absl::Minutes(1);
  plan_.awaits_silent_hosts = false;
  plan_.silent_hosts = {{"b:7431", "it was silent"}, {"c:7431", "it was silent"}};
  for (ScriptedHost& host : hosts_) host.history_reach = absl::Minutes(1);
  hosts_[1].silent_until_ns = kNoDeadline;
  hosts_[2].silent_until_ns = time_.NsAfter(absl::Seconds(1));
  const v1::Manifest manifest = *Capture();
  EXPECT_LT(time_.NowNs() - SimulatedTime::kEpochNs, 1'600'000'000);
  EXPECT_EQ(ExitCodeOf(manifest), kExitPartial);
  EXPECT_EQ(manifest.hosts(1).reason(), "it was silent");
  EXPECT_EQ(manifest.hosts(2).status(), kComplete);
}

TEST_F(ClusterCaptureTest, AHostThatWasSilentAndIsBackIsWaitedFor) {
  plan_.silent_hosts = {{"b:7431", "it was silent"}};
  hosts_[1].attach_time = absl::Seconds(5);
  const v1::Manifest manifest = *Capture();
  EXPECT_EQ(ExitCodeOf(manifest), kExitComplete);
  EXPECT_GT(manifest.start_ns(), hosts_[1].prepared_at_ns);
}

TEST_F(ClusterCaptureTest, AHostWhoseSummaryFailsOrNeverComesGivesItsEvents) {
  plan_.summary_kept = 16;
  hosts_[1].summary_status = absl::InternalError("out of memory");
  hosts_[2].never_summarizes = true;
  const v1::Manifest manifest = *Capture();
  EXPECT_EQ(ExitCodeOf(manifest), kExitComplete);
  EXPECT_TRUE(manifest.hosts(0).stream().has_summary());
  EXPECT_FALSE(hosts_[0].is_released);
  for (const int i : {1, 2}) {
    EXPECT_FALSE(manifest.hosts(i).stream().has_summary());
    EXPECT_EQ(*ReadFile(session_ / SessionFolder::StreamName(i), 1 << 20), hosts_[i].spool);
    EXPECT_TRUE(hosts_[i].is_released);
  }
  EXPECT_THAT(manifest.hosts(1).notes(), testing::Contains(testing::HasSubstr("out of memory")));
  EXPECT_THAT(manifest.hosts(2).notes(), testing::Contains(testing::HasSubstr("in time")));
}

TEST_F(ClusterCaptureTest, AKeptSessionLeavesWithTheDaemonsWhatIsNotSafelyHere) {
  plan_.summary_kept = 16;
  plan_.kept_folder = "final";
  hosts_[1].read_status = absl::UnavailableError("gone");
  const v1::Manifest manifest = *Capture();
  EXPECT_EQ(manifest.hosts(1).reason(), "gone; get the rest with: planetrace fetch final");
  std::filesystem::remove(session_ / SessionFolder::StreamName(2));
  ReleaseCaptures(manifest, linked_, plan_.timeout, session_, time_);
  EXPECT_TRUE(hosts_[0].is_released);
  EXPECT_FALSE(hosts_[1].is_released);
  EXPECT_FALSE(hosts_[2].is_released);
}

TEST_F(ClusterCaptureTest, ASessionThatIsNotKeptLeavesNothingAndAdvisesNoFetch) {
  plan_.kept_folder = "";
  hosts_[1].read_status = absl::UnavailableError("gone");
  const v1::Manifest manifest = *Capture();
  EXPECT_EQ(manifest.hosts(1).reason(), "gone");
  ReleaseCaptures(manifest, linked_, plan_.timeout, /*kept_folder=*/"", time_);
  for (const ScriptedHost& host : hosts_) EXPECT_TRUE(host.is_released);
}

}  // namespace
}  // namespace planetrace
