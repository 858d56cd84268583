#include "client/import/trace/torch_step_writer.h"

#include "absl/strings/match.h"
#include "proto/base/status.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {

TorchStepWriter::TorchStepWriter(const TraceWindow& window, const v1::Process& process,
                                 TorchWriter& writer)
    : window_(window), trace_(*window.trace), writer_(writer) {
  if (!window.steps.empty()) return;
  const auto earlier = process.counts().find(kFoundStepsCount);
  found_steps_.emplace(earlier == process.counts().end() ? 0
                                                         : static_cast<int64_t>(earlier->second));
}

absl::Status TorchStepWriter::AddStep(const StagedStream::Item& step,
                                      const std::vector<NamedStat>& stats) {
  const TorchWriter::Target& target = writer_.TargetOf(step, LineKind::kSteps);
  step_ = step.FindStat(stat::kStepNumber).value_or(StatValue()).AsInt();
  step_end_ps_ = step.end_ps();
  if (!absl::StartsWith(step.name(), "ProfilerStep#")) {
    return writer_.Write(target, step.start_ps, step.duration_ps, step.name(), stats);
  }
  RETURN_IF_ERROR(WriteHeldStep(/*is_shutdown=*/false));
  step_contents_.BeginStep(step.end_ps());
  HeldStep held{target, step.start_ps, step.duration_ps, step.name()};
  for (const NamedStat& stat : stats)
    held.stats.emplace_back(stat.key, stat.value, stat.value.text);
  held.is_cut = step.FindStat(stat::kCut).has_value();
  held_step_ = std::move(held);
  return absl::OkStatus();
}

std::optional<int64_t> TorchStepWriter::StepOf(const StagedStream::Item& event) const {
  if (found_steps_) return found_steps_->open_number();
  return event.start_ps < step_end_ps_ ? std::optional(step_) : std::nullopt;
}

absl::Status TorchStepWriter::WriteHeldStep(bool is_shutdown) {
  if (!held_step_) return absl::OkStatus();
  const HeldStep& held = *held_step_;
  std::vector<NamedStat> stats;
  stats.reserve(held.stats.size() + 1);
  for (const auto& [key, value, text] : held.stats) {
    stats.push_back({key, {value.kind, value.bits, text}});
  }
  if (is_shutdown && !held.is_cut) stats.push_back({stat::kCut, StatValue::Text("exit")});
  return writer_.Write(held.target, held.start_ps, held.duration_ps, held.name, stats);
}

absl::Status TorchStepWriter::AddContent(const StagedStream::Item& event) {
  step_contents_.Add(event);
  if (!found_steps_) return absl::OkStatus();
  if (found_steps_->Add(event)) found_steps_target_ = writer_.TargetOf(event, LineKind::kSteps);
  return WriteFoundSteps(*found_steps_);
}

absl::Status TorchStepWriter::WriteFoundSteps(OptimizerSteps& steps) {
  for (const OptimizerSteps::Step& step : steps.TakeEnded()) {
    std::vector<NamedStat> stats = {{stat::kIsRoot, StatValue::Int(1)},
                                    {stat::kStepNumber, StatValue::Int(step.number)}};
    if (step.cut != nullptr) stats.push_back({stat::kCut, StatValue::Text(step.cut)});
    writer_.Count(kFoundStepsCount);
    RETURN_IF_ERROR(writer_.Write(found_steps_target_, step.start_ps, step.end_ps - step.start_ps,
                                  "step", stats));
  }
  return absl::OkStatus();
}

absl::Status TorchStepWriter::Finish() {
  if (found_steps_ && !window_.time_ns.empty()) {
    found_steps_->Finish((window_.time_ns.max - StagedStream::OriginNs(trace_)) * 1000);
    return WriteFoundSteps(*found_steps_);
  }
  // In a file that is cut short, what the last step lacks may only be lost.
  return WriteHeldStep(!trace_.faults.is_cut && step_contents_.IsLatestUnfinished());
}

}  // namespace planetrace
