#include "client/import/trace/torch_steps.h"

#include "absl/strings/match.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

enum StepContent : uint8_t {
  kHoldsOperator = 1,
  kHoldsLaunch = 2,
  kHoldsBackward = 4,
  kHoldsOptimizer = 8,
};

bool IsOptimizerCall(const Event& event) {
  return absl::StartsWith(event.name(), "Optimizer.step#");
}

bool IsBackwardOp(const Event& event) { return event.FindStat(stat::kForwardThread).has_value(); }

bool IsRuntimeCall(const Event& event, absl::string_view part_of_name) {
  return event.track->line.kind == LineKind::kCudaApi &&
         absl::StrContains(event.name(), part_of_name);
}

}  // namespace

void ProfilerStepContents::BeginStep(int64_t end_ps) {
  if (steps_++ > 0) in_all_earlier_ &= in_latest_;
  in_latest_ = 0;
  end_ps_ = end_ps;
}

// Annotations are no operators: the loader's last call, which finds no batch, has one too.
void ProfilerStepContents::Add(const Event& event) {
  if (event.start_ps >= end_ps_) return;
  const auto is_awaited = [&](StepContent content) {
    return (in_all_earlier_ & ~in_latest_ & content) != 0;
  };
  if (is_awaited(kHoldsOperator) && absl::StrContains(event.name(), "::")) {
    in_latest_ |= kHoldsOperator;
  }
  if (is_awaited(kHoldsLaunch) && IsRuntimeCall(event, "Launch")) in_latest_ |= kHoldsLaunch;
  if (is_awaited(kHoldsBackward) && IsBackwardOp(event)) in_latest_ |= kHoldsBackward;
  if (is_awaited(kHoldsOptimizer) && IsOptimizerCall(event)) in_latest_ |= kHoldsOptimizer;
}

bool ProfilerStepContents::IsLatestUnfinished() const {
  const int lacking = in_all_earlier_ & ~in_latest_;
  // Where gradients accumulate, one earlier step can hold the optimizer's call by chance.
  if (steps_ == 2 && lacking == kHoldsOptimizer && (in_latest_ & kHoldsBackward) != 0) return false;
  return steps_ > 1 && lacking != 0;
}

bool OptimizerSteps::Add(const Event& event) {
  if (!call_.empty() && event.start_ps >= call_end_ps_) EndCall();
  // A graph can replay a backward pass.
  if (IsBackwardOp(event) || IsRuntimeCall(event, "GraphLaunch")) {
    backward_end_ps_ = std::max(backward_end_ps_, event.end_ps());
    called_since_backward_.clear();
    return false;
  }
  // One optimizer can wrap another, and a backward pass can call one for each parameter.
  if (!IsOptimizerCall(event) || !call_.empty() || event.start_ps < backward_end_ps_) return false;
  const int64_t thread = event.track->line.id;
  if (thread != thread_.value_or(thread)) return false;
  call_ = event.name();
  call_end_ps_ = event.end_ps();
  return !std::exchange(thread_, thread).has_value();
}

void OptimizerSteps::EndCall() {
  constexpr size_t kMaxOptimizers = 64;
  const std::string name = std::exchange(call_, "");
  if (called_since_backward_.size() >= kMaxOptimizers) called_since_backward_.clear();
  // A trace names only an optimizer's class. Two calls for one backward pass are two optimizers'.
  if (!called_since_backward_.insert(name).second && backward_end_ps_ != INT64_MIN) return;
  if (pacer_.empty() || name == pacer_) {
    pacer_ = name;
    BeginStep(nullptr);
  } else if (others_in_step_.contains(name)) {
    pacer_ = name;
    BeginStep("not one iteration");
  } else if (others_in_step_.size() < kMaxOptimizers) {
    others_in_step_.insert(name);
  }
}

void OptimizerSteps::BeginStep(const char* cut_of_last) {
  if (open_) ended_.push_back({open_->number, open_->start_ps, call_end_ps_, cut_of_last});
  open_ = Step{open_ ? open_->number + 1 : first_number_, call_end_ps_};
  others_in_step_.clear();
}

std::optional<int64_t> OptimizerSteps::open_number() const {
  return open_ ? std::optional(open_->number) : std::nullopt;
}

void OptimizerSteps::Finish(int64_t end_ps) {
  if (!call_.empty()) EndCall();
  if (!open_ || open_->number == first_number_) return;
  ended_.push_back({open_->number, open_->start_ps, std::max(end_ps, open_->start_ps), "exit"});
}

}  // namespace planetrace
