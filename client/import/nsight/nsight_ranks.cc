#include "client/import/nsight/nsight_ranks.h"

#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/import/rank_names.h"
#include "client/import/torch_names.h"

namespace planetrace {
namespace {

// As "NAME=value". Of two with one name, the first counts.
std::vector<std::string> RecordedEnvironment(SqliteFile& file) {
  constexpr size_t kMaxVariables = 1 << 14;
  constexpr size_t kLongestVariable = 256;
  std::vector<std::string> variables;
  const auto add = [&](absl::string_view variable) {
    if (variables.size() == kMaxVariables || variable.size() > kLongestVariable) return;
    std::erase(variables.emplace_back(variable), '"');
  };
  file.Visit({"META_DATA_CAPTURE", {"name", "value"}}, [&](const SqliteRow& row) {
    if (row.Text("name") == "PROCESS_0:ENVIRONMENT_VARIABLE") add(row.Text("value"));
  });
  file.Visit({"TARGET_INFO_SYSTEM_ENV", {"name", "value"}}, [&](const SqliteRow& row) {
    if (row.Text("name") != "DeviceEnvironment") return;
    for (const absl::string_view variable : absl::StrSplit(row.Text("value"), ';')) add(variable);
  });
  return variables;
}

// Changes nothing unless each gets a rank of its own.
bool TakeRanks(const std::vector<TraceWindow*>& leaders,
               absl::FunctionRef<int32_t(const TraceWindow&)> rank_of) {
  std::set<int32_t> ranks;
  for (const TraceWindow* leader : leaders) {
    const int32_t rank = rank_of(*leader);
    if (rank < 0 || rank >= kMaxTorchRanks || !ranks.insert(rank).second) return false;
  }
  for (TraceWindow* leader : leaders) leader->rank = rank_of(*leader);
  return true;
}

int64_t FirstGpuOf(const TraceWindow& window) {
  int64_t first = INT64_MAX;
  for (const PlacedGroup& group : window.groups) {
    if (group.is_on_device) first = std::min(first, group.plane_id);
  }
  return first;
}

void NumberByGpu(std::vector<TraceWindow*> leaders, int node) {
  std::sort(leaders.begin(), leaders.end(), [](const TraceWindow* a, const TraceWindow* b) {
    return std::pair(FirstGpuOf(*a), a->pid) < std::pair(FirstGpuOf(*b), b->pid);
  });
  int64_t rank = std::max(node, 0) * std::ssize(leaders);
  if (rank + std::ssize(leaders) > kMaxTorchRanks) rank = 0;
  for (TraceWindow* leader : leaders) leader->rank = static_cast<int32_t>(rank++);
  leaders[0]->trace->notes.emplace_back(
      "the export records no ranks, so its processes are numbered in the order of their GPUs");
}

void RankLeaders(const NsightRankClues& clues, const std::vector<TraceWindow*>& leaders) {
  StagedTrace& trace = *leaders[0]->trace;
  const auto of_mpi = [&](const TraceWindow& window) {
    const auto found = clues.of_mpi.find(window.main_pid);
    return found == clues.of_mpi.end() ? kNoRank : found->second;
  };
  const auto of_launch = [&](const TraceWindow&) { return clues.launch.rank; };
  if (TakeRanks(leaders, of_mpi) || TakeRanks(leaders, of_launch)) {
    const bool agrees = leaders.size() == 1 && leaders[0]->rank == clues.launch.rank;
    if (agrees && clues.launch.world_size <= kMaxTorchRanks) {
      trace.world_size = clues.launch.world_size;
    }
    return;
  }
  const auto of_nccl = [&](const TraceWindow& window) {
    const auto found = clues.of_nccl.find(window.main_pid);
    return found == clues.of_nccl.end() ? kNoRank : found->second.rank;
  };
  const auto of_name = [&](const TraceWindow& window) {
    return RankInText(trace.pids[window.main_pid].labels).value_or(kNoRank);
  };
  if (!TakeRanks(leaders, of_nccl) && !TakeRanks(leaders, of_name)) {
    if (leaders.size() == 1 || !leaders[0]->has_device) return;
    NumberByGpu(leaders, clues.launch.rank);
  }
  // Such a rank says nothing of which others there are.
  for (TraceWindow* leader : leaders) leader->has_rank_from_name = true;
}

}  // namespace

NsightRankClues ReadNsightRankClues(NsightTrace& trace) {
  const std::vector<std::string> environment = RecordedEnvironment(trace.file());
  std::vector<const char*> pointers;
  pointers.reserve(environment.size() + 1);
  for (const std::string& variable : environment) pointers.push_back(variable.c_str());
  pointers.push_back(nullptr);
  NsightRankClues clues{.launch = launchers::ReadLaunch(launchers::Variables(pointers.data())),
                        .of_nccl = trace.nccl_places()};
  trace.file().Visit({"MPI_RANKS", {"globalTid", "rank"}}, [&](const SqliteRow& row) {
    const std::optional<int> process = trace.FindProcess(row.Integer("globalTid").value_or(0));
    const int64_t rank = row.Integer("rank").value_or(kNoRank);
    if (process && rank >= 0 && rank < kMaxTorchRanks) {
      clues.of_mpi[*process] = static_cast<int32_t>(rank);
    }
  });
  return clues;
}

void AssignNsightRanks(const NsightRankClues& clues, std::vector<TraceWindow>& windows) {
  const bool any_has_device =
      std::any_of(windows.begin(), windows.end(), std::mem_fn(&TraceWindow::has_device));
  const auto works = [&](const TraceWindow& window) {
    return any_has_device ? window.has_device : !window.steps.empty();
  };
  const bool any_works = std::any_of(windows.begin(), windows.end(), works);
  std::vector<TraceWindow*> leaders;
  for (TraceWindow& window : windows) {
    window.is_worker = any_works && !works(window);
    if (!window.is_worker) leaders.push_back(&window);
  }
  RankLeaders(clues, leaders);
  for (TraceWindow& window : windows) {
    window.shares_trace = window.is_worker || leaders.size() > 1;
    if (window.is_worker && leaders.size() == 1) window.rank = leaders[0]->rank;
  }
}

}  // namespace planetrace
