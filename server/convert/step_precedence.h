// Keeps a step from being counted twice, where a job marks it and the agent also finds it.
#pragma once

#include <optional>
#include <span>

#include "server/convert/selection.h"
#include "server/convert/wide_record.h"
#include "tracer/abi/records.h"

namespace planetrace {

class StepPrecedence {
 public:
  // For each record that begins a step. False if the event is to be left out. Otherwise it may have
  // become a plain scope.
  bool Admit(abi::Track track, WideRecord& record);

  // Once nobody asks for the job's marks any more, the agent's own steps count again.
  void SetSelections(std::span<const Selection> selections);

  // Through the tracing API or NVTX. The steps that the agent infers are left out from then on.
  bool job_marks_steps() const { return marks_need_.has_value(); }
  // An agent of the first release finds steps only as a part of its PyTorch tracer.
  bool steps_stop_with_torch() const { return steps_stop_with_torch_; }

 private:
  std::optional<Selection> marks_need_;
  bool agent_passes_on_markers_ = false;
  bool steps_stop_with_torch_ = false;
};

}  // namespace planetrace
