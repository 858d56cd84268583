#include "client/commands/look_choice.h"

#include "client/commands/judgement.h"
#include "tests/client/made_job.h"

namespace planetrace {
namespace {

using absl::Hours;
using absl::Minutes;
using absl::Seconds;
using report::MadeJob;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;

class ChoosePastTest : public testing::Test {
 protected:
  v1::Progress& Add(const std::string& job, int rank, absl::Duration age,
                    std::optional<absl::Duration> failed_ago = std::nullopt) {
    const auto ago = [](absl::Duration time) {
      return absl::ToInt64Nanoseconds(Hours(999) - time);
    };
    answer_.mutable_history()->set_now_ns(ago(Hours(0)));
    v1::Process& process = *answer_.mutable_host()->add_processes();
    process.set_id(answer_.host().processes_size());
    process.set_job(job);
    process.set_rank(rank);
    v1::Progress& progress = *answer_.mutable_history()->add_progress();
    progress.set_process_id(process.id());
    progress.set_since_ns(ago(age));
    if (failed_ago) progress.set_ended_ns(ago(*failed_ago));
    return progress;
  }
  PastChoice Choose() const { return ChoosePast({&answer_, 1}); }

  v1::ListProcessesResponse answer_;
};

TEST_F(ChoosePastTest, LongStepsNeedMoreThanFiveMinutes) {
  v1::Progress& progress = Add("a", 0, Hours(9));
  EXPECT_EQ(Choose().last, Minutes(5));
  progress.set_usual_step_ns(absl::ToInt64Nanoseconds(Seconds(40)));
  EXPECT_EQ(Choose().last, Minutes(20));
}

TEST_F(ChoosePastTest, SummariesOfManyRanksHoldFewerStepsButStillThoseBeforeAStandstill) {
  v1::Progress& progress = Add("a", 0, Hours(9));
  progress.set_steps(1000);
  progress.set_usual_step_ns(absl::ToInt64Nanoseconds(Seconds(1)));
  progress.set_progress_ns(answer_.history().now_ns());
  EXPECT_EQ(ChoosePast({&answer_, 1}, 10'000).last, Minutes(5));
  EXPECT_EQ(ChoosePast({&answer_, 1}, 150).last, Seconds(30));
  progress.set_usual_step_ns(absl::ToInt64Nanoseconds(absl::Milliseconds(100)));
  EXPECT_EQ(ChoosePast({&answer_, 1}, 150).last, Seconds(10));
  progress.set_progress_ns(answer_.history().now_ns() - absl::ToInt64Nanoseconds(Minutes(2)));
  EXPECT_EQ(ChoosePast({&answer_, 1}, 150).last, Seconds(130));
}

TEST_F(ChoosePastTest, AFewHostsAreReadFirstOnlyWhileEveryRankMakesSteps) {
  v1::Progress& progress = Add("a", 0, Hours(9));
  progress.set_usual_step_ns(absl::ToInt64Nanoseconds(Seconds(2)));
  progress.set_progress_ns(answer_.history().now_ns());
  std::vector answers(40, answer_);
  for (size_t i = 0; i < answers.size(); ++i)
    answers[i].mutable_host()->set_address(std::to_string(i));
  EXPECT_THAT(ChooseScouts(answers).addresses, ElementsAre("0", "1", "2", "3"));
  EXPECT_EQ(ChooseScouts(answers).gpu_look, Seconds(12));
  EXPECT_TRUE(ChooseScouts(std::span(answers).first(8)).addresses.empty());
  v1::Progress& last = *answers.back().mutable_history()->mutable_progress(0);
  last.set_ended_ns(progress.progress_ns());
  EXPECT_TRUE(ChooseScouts(answers).addresses.empty());
  last.clear_ended_ns();
  last.set_progress_ns(progress.progress_ns() - absl::ToInt64Nanoseconds(Seconds(15)));
  EXPECT_TRUE(ChooseScouts(answers).addresses.empty());
}

TEST_F(ChoosePastTest, AllowsTwoOfTheLongestStepsForAttaching) {
  const auto time_to_attach = [&] { return TimeToAttach({&answer_, 1}); };
  Add("dead", 0, Hours(9), Hours(8)).set_usual_step_ns(absl::ToInt64Nanoseconds(Hours(1)));
  Add("a", 0, Hours(1)).set_usual_step_ns(absl::ToInt64Nanoseconds(Seconds(8)));
  EXPECT_EQ(time_to_attach(), Seconds(16));
  v1::Progress::Step& only_step = *Add("young", 0, Minutes(1)).mutable_last_step();
  only_step.set_duration_ns(absl::ToInt64Nanoseconds(Seconds(30)));
  EXPECT_EQ(time_to_attach(), Minutes(1));
  only_step.set_duration_ns(absl::ToInt64Nanoseconds(Hours(1)));
  EXPECT_EQ(time_to_attach(), Minutes(2));
}

TEST_F(ChoosePastTest, ReachesTheFirstDeathOfTheLastRun) {
  Add("a", 0, Hours(20), Hours(19));
  Add("a", 0, Hours(9), Hours(8));
  Add("a", 1, Hours(9), Hours(8) - Minutes(30));
  Add("notebook", kNoRank, Hours(30));
  EXPECT_EQ(Choose().last, Hours(8) + Minutes(5));
}

TEST_F(ChoosePastTest, ReachesADeathThatOthersStillWaitFor) {
  Add("a", 0, Hours(9), Hours(1));
  Add("a", 1, Hours(9));
  EXPECT_EQ(Choose().last, Hours(1) + Minutes(5));
}

TEST_F(ChoosePastTest, OnlyMentionsADeathFromBeforeTheRunningJob) {
  Add("a", 0, Hours(9), Hours(2));
  Add("a", 0, Hours(1));
  EXPECT_EQ(Choose().last, Minutes(5));
  EXPECT_EQ(Choose().older_failure, Hours(2));
}

TEST_F(ChoosePastTest, ALaterFailureOfAnotherJobHidesNoDeathThatOthersWaitFor) {
  Add("a", 0, Hours(9), Hours(1));
  Add("a", 1, Hours(9));
  Add("b", 0, Minutes(9), Minutes(2));
  Add("c", 0, Hours(9), Hours(3));
  EXPECT_EQ(Choose().last, Hours(1) + Minutes(5));
  EXPECT_EQ(Choose().older_failure, Hours(3));
}

// The history of one rank, in which `steps` fill the time.
std::optional<LiveLook> LookAfter(int64_t seconds, int steps, const std::string& other_thread = "",
                                  const std::string& found = "") {
  MadeJob job;
  const int64_t us = seconds * 1'000'000;
  job.SetWindow(us, us);
  job.AddRank(0);
  for (int i = 0; i < steps; ++i) job.AddStep(100 + i, i * (us / steps), us / steps);
  job.AddSamples(0, us, "job.py:1:2 main");
  job.AddSamples(0, us, "libc.so.6 poll", {}, 7, other_thread);
  const std::unique_ptr<report::Profile> profile = *job.TryScan();
  std::vector<report::Finding> findings;
  if (!found.empty()) findings.push_back({.kind = found, .job = profile->jobs[0].name});
  return ChooseLiveLook(*profile, findings);
}

TEST(ChooseLiveLook, AHistoryWithEnoughStepsIsAllThatItTakes) { EXPECT_FALSE(LookAfter(60, 100)); }

TEST(ChooseLiveLook, AServerGetsFinerSamplesUnlessItsHistoryHasAFinding) {
  EXPECT_EQ(LookAfter(200, 0)->duration, Seconds(5));
  EXPECT_FALSE(LookAfter(200, 0)->needs_past);
  EXPECT_EQ(LookAfter(200, 0, "cuda-EvtHandlr")->duration, Seconds(5));
  EXPECT_FALSE(LookAfter(200, 0, "", "memory_growth"));
}

TEST(IsIncident, AHangNeedsItsPast) {
  EXPECT_TRUE(IsIncident({.kind = "absent"}));
  EXPECT_FALSE(IsIncident({.kind = "straggler"}));
}

TEST(DoubtAboutHang, IsForAStandstillThatIsTooShortToJudge) {
  const auto doubt_after = [](int64_t seconds, int steps) {
    MadeJob job;
    job.SetWindow(seconds * 1'000'000, 0);
    job.AddRank(0);
    for (int64_t i = 0; i < steps; ++i) job.AddStep(100 + i, i * 1'000'000, 1'000'000);
    job.AddSamples(0, seconds * 1'000'000, "job.py:1:2 main");
    return DoubtAboutHang(**job.TryScan());
  };
  EXPECT_THAT(doubt_after(10, 0), HasSubstr("-d 40s"));
  EXPECT_THAT(doubt_after(13, 3), HasSubstr("the last 10 s"));
  EXPECT_EQ(doubt_after(10, 9), "");
  EXPECT_EQ(doubt_after(40, 0), "");
}

TEST(Judge, ComparesTheLatestStepsThatFitAndKeepsAnEarlyDeath) {
  MadeJob job;
  job.SetWindow(4'000'000, 0);
  // So many processes leave each of them room for 1,000 steps.
  for (int i = 0; i < 1498; ++i) job.AddRank(kNoRank).set_job("idle");
  v1::Process& dead = job.AddRank(0);
  dead.set_job("dead");
  dead.mutable_exit()->set_signal(9);
  dead.mutable_exit()->set_time_ns(SessionBuilder::kStartNs + 2'000'000);
  job.AddStep(100, 0, 1000);
  job.AddRank(0).set_job("long");
  for (int64_t i = 0; i < 2000; ++i) job.AddStep(100 + i, i * 1000, 1000);
  for (int64_t i = 0; i < 1000; ++i) job.AddStep(2100 + i, 2'000'000 + i * 2000, 2000);
  EXPECT_THAT(job.View({}).notes_on_findings, Contains(HasSubstr("Only the first 1,000")));
  const report::Report answer = Judge(job.session(), {}, **job.TryScan(), report::Format::kText);
  EXPECT_THAT(answer.notes_on_findings, ElementsAre(HasSubstr("Only the last 800 ms of 4 s")));
  EXPECT_EQ(answer.step_ns.at("long"), 2e6);
  EXPECT_THAT(Verdicts(answer), ElementsAre("died 0"));
}

TEST(ChooseLiveLook, AThinHistoryGetsALookUntilThereAreSteps) {
  EXPECT_THAT(LookAfter(2, 100)->reason, HasSubstr("only 2 s"));
  EXPECT_THAT(LookAfter(60, 4)->reason, HasSubstr("only 4 steps"));
  EXPECT_THAT(LookAfter(20, 0)->reason, HasSubstr("no step yet"));
  EXPECT_FALSE(LookAfter(60, 4)->duration);
}

TEST(ChooseLiveLook, AGpuJobGetsALookOfSomeStepsUnlessItHangs) {
  EXPECT_EQ(LookAfter(60, 600, "cuda-EvtHandlr")->duration, Seconds(3));
  EXPECT_EQ(LookAfter(60, 30, "cuda-EvtHandlr")->duration, Seconds(12));
  EXPECT_EQ(LookAfter(600, 12, "cuda-EvtHandlr", "slow_steps")->duration, Minutes(1));
  EXPECT_FALSE(LookAfter(60, 3, "cuda-EvtHandlr", "stalled"));
}

}  // namespace
}  // namespace planetrace
