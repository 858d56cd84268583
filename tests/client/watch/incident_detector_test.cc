#include "client/watch/incident_detector.h"

#include <gmock/gmock.h>

#include <csignal>
#include <random>

#include "absl/strings/str_cat.h"

namespace planetrace {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// Four ranks in lockstep, as their daemons would describe them twice a second.
class WatchedJob : public testing::Test {
 protected:
  static constexpr int64_t kMs = 1'000'000;

  WatchedJob() { Launch(); }

  void Launch() {
    for (int rank = 0; rank < 4; ++rank) Add(kRankRole, rank);
  }
  WatchedProcess& Add(const std::string& role, int rank) {
    WatchedProcess& one = processes_.emplace_back();
    one.key = absl::StrCat(processes_.size());
    one.host = "node";
    one.process.set_job("job");
    one.process.set_role(role);
    one.process.set_rank(rank);
    one.progress.set_since_ns(now_ns_);
    return one;
  }
  void Pass(int64_t ms) {
    for (const int64_t end_ns = now_ns_ + ms * kMs; now_ns_ < end_ns;) {
      now_ns_ = std::min(end_ns, next_poll_ns_);
      if (now_ns_ < next_poll_ns_) break;
      next_poll_ns_ += 500 * kMs;
      for (const Incident& one : detector_.Observe(processes_, now_ns_)) incidents_[one.id] = one;
    }
  }
  void Steps(int count, int64_t ms) {
    for (int i = 0; i < count; ++i) {
      v1::Progress::Step step;
      step.set_number(++step_);
      step.set_start_ns(now_ns_);
      step.set_duration_ns(ms * kMs);
      Pass(ms);
      for (WatchedProcess& one : processes_) {
        v1::Progress& progress = one.progress;
        if (progress.ended_ns() != 0 || one.process.role() != kRankRole) continue;
        step.set_usual_ns(progress.usual_step_ns());
        if (step.usual_ns() != 0 && ms >= 1000) *progress.add_slow_steps() = step;
        if (progress.slow_steps_size() > 16) progress.mutable_slow_steps()->DeleteSubrange(0, 1);
        *progress.mutable_last_step() = step;
        progress.set_progress_ns(now_ns_);
        progress.set_steps(progress.steps() + 1);
        if (progress.steps() >= 5) progress.set_usual_step_ns(usual_ms_ * kMs);
        if (progress.steps() == 1) continue;
        progress.set_longest_step_ns(std::max(progress.longest_step_ns(), ms * kMs));
      }
    }
  }
  v1::Exit& End(size_t index) {
    processes_[index].progress.set_ended_ns(now_ns_);
    return *processes_[index].process.mutable_exit();
  }
  std::vector<std::string> Kinds() const {
    std::vector<std::string> kinds;
    for (const auto& [id, one] : incidents_) {
      kinds.push_back(absl::StrCat(NameOf(one.kind), one.repeats == 0 ? "" : "+",
                                   one.repeats == 0 ? "" : absl::StrCat(one.repeats)));
    }
    return kinds;
  }

  int64_t now_ns_ = int64_t{1} << 60;
  int64_t next_poll_ns_ = now_ns_;
  int64_t usual_ms_ = 100;
  int64_t step_ = 0;
  std::vector<WatchedProcess> processes_;
  IncidentDetector detector_{now_ns_};
  std::map<uint64_t, Incident> incidents_;
};

TEST_F(WatchedJob, AHangIsOneIncidentWithItsTimeoutsOrItsRecovery) {
  Steps(30, 100);
  Steps(1, 25'000);
  Steps(30, 100);
  EXPECT_THAT(Kinds(), ElementsAre("hang"));
  EXPECT_THAT(incidents_[1].summary, HasSubstr("in step 31"));
  Pass(1'000'000);
  for (int rank = 0; rank < 4; ++rank) End(rank).set_signal(SIGABRT);
  Pass(5000);
  EXPECT_THAT(Kinds(), ElementsAre("hang", "hang+4"));
}

TEST_F(WatchedJob, StartUpCompilingAndBusyCodeGetTenMinutes) {
  processes_[1].progress.set_is_in_collective(true);
  Steps(1, 500'000);
  Steps(30, 100);
  processes_[0].progress.set_is_compiling(true);
  Pass(500'000);
  processes_[0].progress.set_is_compiling(false);
  processes_[2].progress.set_busy_share(0.6);
  Pass(90'000);
  EXPECT_THAT(Kinds(), IsEmpty());
  Pass(20'000);
  EXPECT_THAT(Kinds(), ElementsAre("hang"));
}

TEST_F(WatchedJob, AProcessWithNoStepsMayIdleForEver) {
  Pass(3'600'000);
  EXPECT_THAT(Kinds(), IsEmpty());
}

TEST_F(WatchedJob, RegularCheckpointsAreOneSlowStepAndALongerStallAnother) {
  for (int round = 0; round < 10; ++round) {
    Steps(49, 100);
    Steps(1, 1500 + 20 * round);
  }
  Steps(10, 100);
  Steps(1, 5000);
  Steps(10, 100);
  EXPECT_THAT(Kinds(), ElementsAre("slow_step+9", "slow_step"));
  EXPECT_EQ(incidents_[1].step, 50);
}

TEST_F(WatchedJob, TheFirstToRaiseIsNamedThoughItEndsLast) {
  Steps(30, 100);
  v1::Exit& first = *processes_[2].process.mutable_exit();
  first.set_exception("ValueError: bad label");
  first.set_exception_time_ns(now_ns_);
  Pass(100);
  for (const int rank : {0, 3, 1, 2}) {
    End(rank).set_code(1);
    Pass(50);
  }
  Pass(100'000);
  EXPECT_THAT(Kinds(), ElementsAre("death+3"));
  EXPECT_EQ(incidents_[1].rank, 2);
  EXPECT_THAT(incidents_[1].summary, HasSubstr("ValueError: bad label"));
}

TEST_F(WatchedJob, SurvivorsThatHangAreNoSecondIncidentButTheNextLifesDeathIs) {
  for (int life = 0; life < 5; ++life) {
    Steps(100, 100);
    End(4 * life + 2).set_signal(SIGKILL);
    Pass(100'000);
    for (const int rank : {0, 1, 3}) End(4 * life + rank).set_signal(SIGTERM);
    Pass(2000);
    Launch();
  }
  EXPECT_THAT(Kinds(), ElementsAre("death+3", "death+3", "death+11"));
}

TEST_F(WatchedJob, InterruptsAndHelpersThatFailAreNoDeaths) {
  Add("other", kNoRank);
  Add(kWorkerRole, 1);
  Steps(30, 100);
  End(4).set_exception("ImportError");
  End(5).set_signal(SIGTERM);
  Steps(30, 100);
  End(0).set_exception("KeyboardInterrupt");
  Pass(10);
  End(1).set_exception("RuntimeError: connection closed by peer");
  Pass(100'000);
  EXPECT_THAT(Kinds(), IsEmpty());
}

TEST_F(WatchedJob, WhatWasOverBeforeTheWatchBeganIsLeftAlone) {
  Steps(30, 100);
  Steps(1, 3000);
  End(0).set_signal(SIGKILL);
  Pass(5000);
  IncidentDetector late(now_ns_);
  EXPECT_THAT(late.Observe(processes_, now_ns_), IsEmpty());
  // The survivors' hang is not over.
  EXPECT_THAT(late.Observe(processes_, now_ns_ + 100'000 * kMs),
              ElementsAre(testing::Field(&Incident::kind, IncidentKind::kHang)));
}

TEST_F(WatchedJob, AKillThatIsNoticedJustAfterAPeersExceptionIsStillFirst) {
  Steps(30, 100);
  End(0).set_exception("RuntimeError: connection closed by peer");
  Pass(100);
  End(3).set_signal(SIGKILL);
  Pass(5000);
  EXPECT_THAT(Kinds(), ElementsAre("death+1"));
  EXPECT_EQ(incidents_[1].rank, 3);
}

TEST_F(WatchedJob, NoisyStepsOfAnyLengthWithRegularPausesAreNeverAHang) {
  std::mt19937 random(1);
  for (int job = 0; job < 30; ++job) {
    processes_.clear();
    Launch();
    usual_ms_ = int64_t{10} << random() % 11;
    // A pause that grows slowly, from one that is too short to be taken for a hang.
    for (int64_t pause_ms = 15'000; pause_ms < 100'000; pause_ms += pause_ms / 2) {
      for (int i = 0; i < 8; ++i)
        Steps(1, usual_ms_ * static_cast<int64_t>(70 + random() % 100) / 100);
      Steps(1, pause_ms);
    }
  }
  EXPECT_THAT(Kinds(), testing::Each(HasSubstr("slow_step")));
}

}  // namespace
}  // namespace planetrace
