#include "client/export/host_steps.h"

namespace planetrace {

void HostSteps::AddChunk(const LoadedChunk& loaded) {
  const v1::Process* process = loaded.plane->process;
  if (process == nullptr) return;
  const analysis::ProcessAnalysis::Options options{
      .time_base = stream_.time_base(), .main_thread = process->pid(), .max_kept = max_steps_};
  analyses_.try_emplace(process, options, names_, budget_).first->second.AddChunk(loaded.chunk);
}

analysis::StepSummary HostSteps::StepsOf(const v1::Process& process) const {
  const auto found = analyses_.find(&process);
  if (found == analyses_.end()) return {};
  return analysis::ProcessAnalysis(found->second).Finish();
}

}  // namespace planetrace
