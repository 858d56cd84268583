#include <gmock/gmock.h>

#include <random>

#include "tracer/training/pacer.h"
#include "tracer/training/step_names.h"

namespace planetrace::agent {
namespace {

TEST(Pacer, SettlesOnOneStepForEachIterationWhateverRanBefore) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    Pacer pacer;
    // Optimizers that ran once and are gone, then one for each parameter of a model.
    for (auto gone = 1 + random() % 30; gone > 0; --gone) pacer.OnCall(1000 + gone);
    const CalleeId optimizers = 1 + random() % 40;
    const auto iterate = [&](int iterations) {
      for (int i = 0; i < iterations; ++i) {
        for (CalleeId id = 1; id <= optimizers; ++id) pacer.OnCall(id);
      }
    };
    iterate(40);
    const int64_t before = pacer.steps();
    iterate(10);
    ASSERT_EQ(pacer.steps() - before, 10) << seed;
  }
}

std::string TextOfStep(const std::optional<NamedStep>& step) {
  return step ? std::string(step->name) + "=" + std::to_string(step->number) : "";
}

TEST(StepNames, GiveTheNumberOnlyWhereTheyNameAStep) {
  EXPECT_EQ(TextOfStep(ParseStepAnnotation("train#step_num=3#")), "train=3");
  EXPECT_EQ(TextOfStep(ParseStepAnnotation("t#a=1,step_num=-4,b=2#")), "t=-4");
  for (const char* other : {"", "#", "##", "t#my_step_num=3#", "t#step_num=#", "t#step_num=3x#"}) {
    EXPECT_EQ(TextOfStep(ParseStepAnnotation(other)), "") << other;
  }
  EXPECT_EQ(TextOfStep(ParseNumberedStep("ProfilerStep#12")), "ProfilerStep=12");
  EXPECT_EQ(TextOfStep(ParseNumberedStep("train_iter_7")), "train_iter=7");
  for (const char* other : {"", "7", "layer 7", "step", "e1 step 2", "step 99999999999999999999"}) {
    EXPECT_EQ(TextOfStep(ParseNumberedStep(other)), "") << other;
  }
  EXPECT_TRUE(IsNamedLikeTrainingStep("p_Train_step"));
  EXPECT_FALSE(IsNamedLikeTrainingStep("eval_step") ||
               IsNamedLikeTrainingStep("create_train_state"));
}

TEST(StepNames, ReadNothingBeyondAnyText) {
  constexpr std::string_view kPieces[] = {"#", ",", "step_num=", "step", "1", " ", "-"};
  std::mt19937 random(1);
  for (int i = 0; i < 5000; ++i) {
    std::string text;
    for (auto count = random() % 7; count > 0; --count)
      text += kPieces[random() % std::size(kPieces)];
    // The same text in front of more digits must read the same.
    const std::string longer = text + "9#";
    const std::string_view start(longer.data(), text.size());
    ASSERT_EQ(TextOfStep(ParseStepAnnotation(start)), TextOfStep(ParseStepAnnotation(text)))
        << text;
    ASSERT_EQ(TextOfStep(ParseNumberedStep(start)), TextOfStep(ParseNumberedStep(text))) << text;
  }
}

}  // namespace
}  // namespace planetrace::agent
