#include "server/capture/absent_processes.h"

#include "absl/algorithm/container.h"
#include "proto/base/outcome.h"
#include "server/capture/agentless_finder.h"

namespace planetrace {

void ExplainAbsentProcesses(const UnreachedAgents& unreached,
                            const std::vector<std::shared_ptr<Agent>>& connected,
                            const Caller& caller, const ProcessFilter& filter, v1::Host& host) {
  std::vector<std::string> texts = unreached.Refusing(filter);
  if (host.processes().empty()) {
    absl::c_move(unreached.CutOff(filter, connected), std::back_inserter(texts));
    if (texts.empty()) texts.push_back(HintAtAgentlessProcesses(caller, filter));
    // This only adds to the reason, since a host with no process is skipped or failed already.
    for (const std::string& text : texts) Degrade(host, kSkipped, text);
    return;
  }
  for (const std::string& text : texts) {
    // Under a narrower filter the process may not have been asked for, or was read from outside.
    if (filter.takes_whole_jobs()) {
      Degrade(host, kPartial, text);
    } else {
      AddNote(host, text);
    }
  }
}

}  // namespace planetrace
