#include "client/transport/survey.h"

#include <gmock/gmock.h>

#include "tests/client/capture/scripted_link.h"

namespace planetrace {
namespace {

class RepeatedSurveyTest : public testing::Test {
 protected:
  // Polls after a pause of a second, and returns what it says of the second host.
  v1::ListProcessesResponse Poll() {
    time_.RunFor(absl::Seconds(1));
    const int64_t began_ns = time_.NowNs();
    const std::vector<v1::ListProcessesResponse> answers = survey_.Poll(linked_);
    waited_ += absl::Nanoseconds(time_.NowNs() - began_ns);
    EXPECT_EQ(answers.at(0).history().progress_size(), 1);
    return answers.at(1);
  }

  SimulatedTime time_;
  ScriptedHost good_{.name = "good"};
  ScriptedHost other_{.name = "other"};
  std::vector<LinkedHost> linked_ = {
      {{.address = "good:1"}, std::make_shared<ScriptedLink>(good_, time_)},
      {{.address = "other:1"}, std::make_shared<ScriptedLink>(other_, time_)}};
  RepeatedSurvey survey_{{}, absl::Seconds(10), time_};
  absl::Duration waited_;
};

TEST_F(RepeatedSurveyTest, AHungHostCostsOneGraceAndFailsOnlyAtTheTimeout) {
  Poll();
  other_.silent_until_ns = kNoDeadline;
  for (int poll = 0; poll < 8; ++poll) {
    const v1::ListProcessesResponse pending = Poll();
    EXPECT_EQ(pending.host().status(), kComplete);
    EXPECT_EQ(pending.history().progress_size(), 0);
  }
  for (int poll = 0; poll < 30; ++poll) Poll();
  EXPECT_EQ(Poll().host().reason(), "no answer");
  EXPECT_LT(waited_, absl::Milliseconds(1100));
  other_.silent_until_ns = 0;
  Poll();
  EXPECT_EQ(Poll().history().progress_size(), 1);
}

class SurveyTest : public RepeatedSurveyTest {
 protected:
  size_t CountAnswers() {
    return SurveyHosts(linked_, {}, absl::Seconds(10), &silent_, time_).size();
  }

  std::map<std::string, std::string> silent_;
};

TEST_F(SurveyTest, ASilentHostCostsOnlyAGraceAndIsNamed) {
  other_.silent_until_ns = kNoDeadline;
  EXPECT_EQ(CountAnswers(), 1);
  EXPECT_THAT(silent_, testing::ElementsAre(testing::Pair("other:1", "no answer")));
  EXPECT_LT(time_.NowNs() - SimulatedTime::kEpochNs, 2'500'000'000);
}

TEST_F(SurveyTest, ASlowHostThatAnswersPingsIsWaitedFor) {
  other_.attach_time = absl::Seconds(9);
  EXPECT_EQ(CountAnswers(), 2);
  EXPECT_TRUE(silent_.empty());
}

TEST_F(SurveyTest, WithNothingToGoOnWithSilentHostsAreWaitedFor) {
  good_.silent_until_ns = other_.silent_until_ns = time_.NsAfter(absl::Seconds(9));
  EXPECT_EQ(CountAnswers(), 2);
}

}  // namespace
}  // namespace planetrace
