#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "client/import/trace/torch_steps.h"
#include "client/import/trace/torch_writer.h"

namespace planetrace {

// Writes the steps of one window of a JSON trace: its own, or if it marks none, those that its
// optimizer's calls show. torch_steps.h has the rules. Events come in the order of their starts.
class TorchStepWriter {
 public:
  // Found steps are numbered on from those that `process` has from its earlier windows.
  TorchStepWriter(const TraceWindow& window, const v1::Process& process, TorchWriter& writer);

  // A step that the trace marks, with the stats that it is to be written with.
  absl::Status AddStep(const StagedStream::Item& step, const std::vector<NamedStat>& stats);
  // An operator, annotation or runtime call, which the caller writes itself.
  absl::Status AddContent(const StagedStream::Item& event);

  // The number of the step in which the latest event began, on whichever thread: the backward pass
  // launches its kernels from a thread of its own.
  std::optional<int64_t> StepOf(const StagedStream::Item& event) const;

  absl::Status Finish();

 private:
  // A ProfilerStep waits to be written until it is known whether it is the last.
  struct HeldStep {
    TorchWriter::Target target;
    int64_t start_ps = 0;
    int64_t duration_ps = 0;
    std::string name;
    std::vector<std::tuple<std::string, StatValue, std::string>> stats;  // Each with its text.
    bool is_cut = false;
  };

  absl::Status WriteHeldStep(bool is_shutdown);
  absl::Status WriteFoundSteps(OptimizerSteps& steps);

  const TraceWindow& window_;
  const StagedTrace& trace_;
  TorchWriter& writer_;
  int64_t step_ = 0;  // The latest that the trace marks.
  int64_t step_end_ps_ = INT64_MIN;
  std::optional<HeldStep> held_step_;
  ProfilerStepContents step_contents_;
  std::optional<OptimizerSteps> found_steps_;  // Only if the window marks no steps.
  TorchWriter::Target found_steps_target_;
};

}  // namespace planetrace
