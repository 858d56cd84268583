// NCCL loads one profiler plugin. `planetrace run` names the agent, which would displace the one
// that NCCL finds when none is named: libnccl-profiler.so, or else one inside the network plugin.
#pragma once

namespace planetrace::agent {

// The table to give NCCL for `symbol`, which is ncclProfiler_vN. If the job has a plugin, that is
// its table, or null where it lacks this interface. Otherwise it is `own_table`.
void* ChoosePlugin(const char* symbol, void* own_table);

bool GaveWayToOtherPlugin();

}  // namespace planetrace::agent
