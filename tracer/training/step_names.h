// What the name of a range or function says about a training loop.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

struct NamedStep {
  std::string_view name;  // Without the number.
  int64_t number;
};

// For "train#step_num=12#", with any other arguments between the two #.
std::optional<NamedStep> ParseStepAnnotation(std::string_view text);
// For "step 12", "train_step_12", "Iteration 12" or "ProfilerStep#12".
std::optional<NamedStep> ParseNumberedStep(std::string_view text);

// True for "train_step" or "update", but not for "eval_step".
bool IsNamedLikeTrainingStep(std::string_view function);

}  // namespace planetrace::agent

#pragma GCC visibility pop
