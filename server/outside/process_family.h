// Gives a job, a role and a rank to processes that have no agent, by the rules of
// server/agents/process_tree.h. What an agent would have told is read from the launchers' variables
// of the process and its relatives. A rank that only the framework knows stays unknown.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/agents/agent.h"
#include "server/outside/process_table.h"

namespace planetrace {

using AgentsByPid = std::map<pid_t, std::shared_ptr<Agent>>;

// It reads each process once, with the rights of the calling thread, and so is for one moment only.
class ProcessFamily {
 public:
  // Both must outlive it.
  ProcessFamily(const ProcessTable& table, const AgentsByPid& agents)
      : table_(table), agents_(agents) {}

  // Sets the job, role, rank, local rank and world size.
  void Describe(const ProcessTable::Entry& entry, v1::Process& process);

 private:
  struct Relative {
    std::vector<std::string> lineage;  // As ProcessTree::Place takes it.
    std::shared_ptr<ProcessTree::Node> node;
  };

  const Relative& Add(const ProcessTable::Entry& entry, int depth = 0);
  const ProcessTable::Entry* StarterOf(const ProcessTable::Entry& entry) const;
  void AddDescendants(const ProcessTable::Entry& entry);

  const ProcessTable& table_;
  const AgentsByPid& agents_;
  ProcessTree tree_;
  std::map<pid_t, Relative> relatives_;
};

}  // namespace planetrace
