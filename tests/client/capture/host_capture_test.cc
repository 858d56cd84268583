// One host's capture against a scripted daemon, in simulated time. The test plays the main thread.

#include "client/capture/host_capture.h"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <csignal>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "client/session/manifest.h"
#include "tests/client/capture/scripted_link.h"

namespace planetrace {
namespace {

class HostCaptureTest : public testing::Test {
 protected:
  using Stage = HostCapture::Stage;

  ~HostCaptureTest() override {
    if (task_.running() == 0) return;
    Abandon();
    Finish();
  }

  // Returns when the host is prepared or has failed.
  void Prepare() {
    task_.Start(capture_.Run());
    time_.RunUntil([this] { return capture_.stage() != Stage::kPreparing; });
  }

  // The window opens in 100 ms. With no length, it stays open.
  void OpenWindow(std::optional<absl::Duration> length) {
    window_.start_ns = In(absl::Milliseconds(100));
    if (length) window_.stop_ns = window_.start_ns + absl::ToInt64Nanoseconds(*length);
    context_.schedule.Update([this](Schedule::State& state) { state.window = window_; });
  }

  void CloseWindow() {
    window_.stop_ns = In(absl::Milliseconds(10));
    context_.schedule.Update([this](Schedule::State& state) { state.window = window_; });
  }

  void Abandon() {
    context_.schedule.Update([](Schedule::State& state) { state.is_abandoned = true; });
  }

  v1::Host Finish() {
    task_.RunAll();
    EXPECT_EQ(capture_.stage(), Stage::kDone);
    time_.Run(capture_.Release());
    return capture_.Outcome();
  }

  void Pass(double seconds) { time_.RunFor(absl::Seconds(seconds)); }
  int64_t In(absl::Duration delay) const { return time_.NowNs() + absl::ToInt64Nanoseconds(delay); }
  double SecondsSince(int64_t ns) const { return static_cast<double>(time_.NowNs() - ns) / 1e9; }

  std::string Downloaded() const {
    return *ReadFile(folder_.path() / SessionFolder::StreamName(0), 1 << 24);
  }

  static void ExpectStatus(const v1::Host& host, const char* status, const char* reason) {
    EXPECT_EQ(host.status(), status);
    EXPECT_THAT(host.reason(), testing::HasSubstr(reason));
  }

  SimulatedTime time_;
  ScriptedHost host_{.clock_offset_ns = 3'600'000'000'000};
  TemporaryFolder folder_ = *TemporaryFolder::Create();
  // The plan's timeout is 10 s, and its lease 30 s.
  CaptureContext context_{.folder = folder_.path(), .host_count = 1, .loop = time_};
  HostCapture capture_{
      context_, 0, {{.address = "dialled:7431"}, std::make_unique<ScriptedLink>(host_, time_)}};
  CommonWindow window_;
  TaskGroup task_{time_};
};

TEST_F(HostCaptureTest, GivesTheWindowOnTheHostsClockAndDownloadsAll) {
  Prepare();
  ASSERT_EQ(capture_.stage(), Stage::kPrepared);
  OpenWindow(absl::Seconds(2));
  Pass(1);
  EXPECT_EQ(capture_.stage(), Stage::kRecording);
  host_.Record();
  host_.Record();
  const v1::Host host = Finish();

  EXPECT_EQ(host_.start_ns, host_.ClockAt(window_.start_ns));
  EXPECT_EQ(host_.stop_ns, host_.ClockAt(window_.stop_ns));
  EXPECT_EQ(host.status(), kComplete);
  EXPECT_EQ(host.name(), "node");
  EXPECT_EQ(host.address(), "dialled:7431");
  EXPECT_EQ(host.processes(0).events(), 2);
  EXPECT_EQ(host.clock().offset_ns(), host_.clock_offset_ns);
  EXPECT_GE(host_.last_probe_ns, window_.stop_ns);
  EXPECT_EQ(Downloaded(), host_.spool);
  EXPECT_FALSE(host.stream().unfinished());
  EXPECT_TRUE(host_.is_released);
}

TEST_F(HostCaptureTest, TheLimitOnCapturesIsTheHostsReason) {
  host_.prepare_status = absl::ResourceExhaustedError("you have 32 captures running");
  Prepare();
  const v1::Host host = Finish();
  ExpectStatus(host, kFailed, "you have 32 captures running");
  EXPECT_EQ(host.name(), "dialled");
  EXPECT_FALSE(host.has_stream());
  EXPECT_FALSE(capture_.is_duplicate());
  EXPECT_FALSE(host_.is_released);
}

TEST_F(HostCaptureTest, SoIsTheRefusalOfADaemonThatRunsOneCaptureAtATime) {
  host_.prepare_status = absl::FailedPreconditionError("alice is capturing: try again then");
  Prepare();
  ExpectStatus(Finish(), kFailed, "alice is capturing");
  EXPECT_EQ(capture_.Progress().error, "alice is capturing: try again then");
}

TEST_F(HostCaptureTest, ADuplicateLeavesTheDaemonsCaptureAlone) {
  host_.prepare_status = absl::AlreadyExistsError("any text");
  Prepare();
  Finish();
  EXPECT_TRUE(capture_.is_duplicate());
  EXPECT_FALSE(host_.is_released);
}

TEST_F(HostCaptureTest, AClockBefore1970FailsTheHostAndReleasesIt) {
  host_.clock_offset_ns = -2 * SimulatedTime::kEpochNs;
  Prepare();
  const v1::Host host = Finish();
  ExpectStatus(host, kFailed, "not between 1970 and 2096");
  EXPECT_EQ(host.processes(0).status(), kFailed);
  EXPECT_TRUE(host_.is_released);
}

TEST_F(HostCaptureTest, RenewsItsLeaseWhileItWaitsForTheWindow) {
  Prepare();
  for (int round = 0; round < 10; ++round) {
    Pass(5);
    ASSERT_LT(SecondsSince(host_.last_probe_ns), 1);
  }
  EXPECT_EQ(capture_.stage(), Stage::kPrepared);
}

TEST_F(HostCaptureTest, AHostThatIsReachedLateGetsTheSameWindow) {
  Prepare();
  host_.is_reachable = false;
  OpenWindow(absl::Seconds(5));
  Pass(3);
  EXPECT_EQ(capture_.stage(), Stage::kPrepared);
  host_.is_reachable = true;
  EXPECT_TRUE(Finish().has_stream());
  EXPECT_EQ(host_.start_ns, host_.ClockAt(window_.start_ns));
}

TEST_F(HostCaptureTest, AStartThatNeverGetsThroughFailsAfterTheTimeout) {
  Prepare();
  host_.is_reachable = false;
  OpenWindow(absl::Seconds(60));
  const v1::Host host = Finish();
  ExpectStatus(host, kFailed, "the link is down");
  EXPECT_EQ(host.processes(0).reason(), "its host did not start");
  EXPECT_NEAR(SecondsSince(window_.start_ns), 10, 0.3);
}

TEST_F(HostCaptureTest, ARefusedStartIsNotRepeated) {
  host_.start_status = absl::FailedPreconditionError("the daemon has restarted");
  Prepare();
  OpenWindow(absl::Seconds(5));
  ExpectStatus(Finish(), kFailed, "restarted");
  EXPECT_LT(time_.NowNs(), window_.start_ns);
}

TEST_F(HostCaptureTest, ResumesAtItsOffsetAfterAnOutageLongerThanTheTimeout) {
  Prepare();
  OpenWindow(absl::Seconds(20));
  host_.Record("before");
  const uint64_t arrived = host_.spool.size();
  Pass(1);
  host_.is_reachable = false;
  host_.Record("during");
  Pass(15);
  EXPECT_EQ(capture_.Progress().error, "the link is down");
  EXPECT_TRUE(capture_.Outcome().stream().unfinished());
  host_.is_reachable = true;
  EXPECT_EQ(Finish().status(), kComplete);
  EXPECT_EQ(host_.read_offsets.back(), arrived);
  EXPECT_EQ(Downloaded(), host_.spool);
}

TEST_F(HostCaptureTest, NoMixOfOutagesAndDamageLosesOrRepeatsAByte) {
  std::mt19937 random(12);
  Prepare();
  OpenWindow(std::nullopt);
  for (int step = 0; step < 200; ++step) {
    host_.is_reachable = random() % 3 != 0;
    host_.damaged_pieces = random() % 4 == 0 ? 1 : 0;
    if (random() % 2 == 0) host_.Record(std::to_string(step));
    Pass(static_cast<double>(random() % 300) / 1000);
  }
  host_.is_reachable = true;
  CloseWindow();
  EXPECT_EQ(Finish().status(), kComplete);
  EXPECT_GT(host_.read_offsets.size(), 20);
  EXPECT_EQ(Downloaded(), host_.spool);
}

TEST_F(HostCaptureTest, AHostThatStaysSilentIsLeftToFetch) {
  Prepare();
  OpenWindow(absl::Seconds(2));
  host_.Record();
  Pass(1);
  host_.is_reachable = false;
  const int64_t lost_ns = time_.NowNs();
  time_.RunUntil([this] { return capture_.stage() == Stage::kDone; });
  EXPECT_NEAR(SecondsSince(lost_ns), 10, 0.5);
  host_.is_reachable = true;
  const v1::Host host = Finish();
  ExpectStatus(host, kPartial, "the link is down; get the rest with: planetrace fetch");
  EXPECT_TRUE(host.stream().unfinished());
  EXPECT_EQ(host.processes(0).events(), 1);
  EXPECT_FALSE(host_.is_released);
}

TEST_F(HostCaptureTest, ADaemonThatForgotTheCaptureIsNotLeftToFetch) {
  Prepare();
  OpenWindow(absl::Seconds(60));
  host_.Record();
  Pass(1);
  host_.read_status = absl::NotFoundError("no such capture");
  const v1::Host host = Finish();
  ExpectStatus(host, kPartial, "the rest is lost, since no such capture");
  EXPECT_FALSE(host.stream().unfinished());
  EXPECT_LT(time_.NowNs(), window_.stop_ns);
}

TEST_F(HostCaptureTest, ADaemonThatAnswersButNeverFinishesIsGivenUp) {
  host_.never_finishes = true;
  host_.Record();
  Prepare();
  OpenWindow(absl::Seconds(1));
  ExpectStatus(Finish(), kPartial, "does not finish");
  EXPECT_NEAR(SecondsSince(window_.stop_ns), 70, 0.5);
}

TEST_F(HostCaptureTest, AnEndThatMovesDuringAnOutageIsSentAfterIt) {
  Prepare();
  OpenWindow(absl::Seconds(60));
  Pass(1);
  host_.is_reachable = false;
  CloseWindow();
  Pass(2);
  EXPECT_GT(host_.stop_ns, host_.ClockAt(window_.stop_ns));
  host_.is_reachable = true;
  EXPECT_EQ(Finish().status(), kComplete);
  EXPECT_EQ(host_.stop_ns, host_.ClockAt(window_.stop_ns));
}

TEST_F(HostCaptureTest, CorrectsTheEndForDriftThatItLearnsOfLater) {
  host_.clock_drift = 100e-6;
  Prepare();
  OpenWindow(absl::Seconds(20));
  Pass(0.1);
  const int64_t true_stop_ns = host_.ClockAt(window_.stop_ns);
  EXPECT_GT(std::abs(host_.stop_ns - true_stop_ns), 1'900'000);
  Finish();
  EXPECT_LT(std::abs(host_.stop_ns - true_stop_ns), 50'000);
}

TEST_F(HostCaptureTest, AbandonedBeforeTheWindowItNeverStarts) {
  Prepare();
  Abandon();
  ExpectStatus(Finish(), kFailed, "interrupted before the window opened");
  EXPECT_EQ(host_.start_ns, 0);
  EXPECT_TRUE(host_.is_released);
}

TEST_F(HostCaptureTest, AbandonedInTheWindowItKeepsWhatArrivedAndTheDaemonTheRest) {
  Prepare();
  OpenWindow(absl::Seconds(60));
  host_.Record();
  Pass(1);
  Abandon();
  const v1::Host host = Finish();
  ExpectStatus(host, kPartial, "interrupted; get the rest with: planetrace fetch");
  EXPECT_EQ(Downloaded(), host_.spool);
  EXPECT_LT(SecondsSince(window_.start_ns), 2);
  EXPECT_FALSE(host_.is_released);
}

TEST_F(HostCaptureTest, LetsTheDaemonFreeWhatIsOnThisDisk) {
  Prepare();
  OpenWindow(absl::Seconds(2));
  host_.Record();
  Pass(0.5);
  EXPECT_EQ(host_.acknowledged_bytes, 0);
  host_.spool += std::string(1 << 20, 'x');
  Pass(0.5);
  EXPECT_EQ(host_.acknowledged_bytes, host_.spool.size());
}

TEST_F(HostCaptureTest, WithAFullDiskItStillTellsTheDaemonWhenToStop) {
  Prepare();
  OpenWindow(std::nullopt);
  host_.Record("fits");
  const std::string fits = host_.spool;
  Pass(1);
  {
    rlimit before{};
    ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
    const auto handler = signal(SIGXFSZ, SIG_IGN);
    const absl::Cleanup restore = [&] {
      setrlimit(RLIMIT_FSIZE, &before);
      signal(SIGXFSZ, handler);
    };
    const rlimit full{.rlim_cur = fits.size() + 10, .rlim_max = before.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &full), 0);
    host_.Record("does not fit");
    Pass(5);
  }
  EXPECT_EQ(capture_.stage(), Stage::kRecording);
  EXPECT_LT(SecondsSince(host_.last_probe_ns), 1);  // Or the lease would end the recording.
  CloseWindow();
  const v1::Host host = Finish();
  EXPECT_EQ(host_.stop_ns, host_.ClockAt(window_.stop_ns));
  ExpectStatus(host, kPartial, "File too large; get the rest with: planetrace fetch");
  EXPECT_EQ(Downloaded(), fits);
  EXPECT_EQ(host.processes(0).events(), 1);
  EXPECT_FALSE(host_.is_released);
}

}  // namespace
}  // namespace planetrace
