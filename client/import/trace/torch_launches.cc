#include "client/import/trace/torch_launches.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/import/trace/torch_collective.h"
#include "proto/xplane/op_name.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

// The driver's queues hold far fewer launches than this.
constexpr size_t kRememberedLaunches = 1 << 16;
constexpr size_t kMaxLaunchLevels = 64;
constexpr size_t kMaxPathBytes = 4 << 20;
// Stands for the id of a graph that the trace does not name. Readers take 0 for no graph at all.
constexpr int64_t kUnnamedGraphId = UINT32_MAX;

}  // namespace

TorchLaunches::TorchLaunches() : launches_(kRememberedLaunches) {
  for (size_t i = 0; i < kMaxLaunchLevels; ++i) {
    level_keys_.push_back(absl::StrCat(stat::kLevelPrefix, i));
  }
}

TorchLaunches::Thread& TorchLaunches::ThreadAt(const Event& event, int64_t id) {
  Thread& thread = threads_[id];
  while (!thread.scopes.empty() && thread.scopes.back().end_ps <= event.start_ps) {
    thread.names.resize(thread.scopes.back().name_at);
    thread.scopes.pop_back();
  }
  return thread;
}

std::shared_ptr<const TorchLaunches::Collective> TorchLaunches::CollectiveOf(const Event& scope) {
  const absl::string_view name = scope.name();
  if (name != "record_param_comms" && !absl::StartsWith(name, "nccl")) return nullptr;
  const auto collective = std::make_shared<Collective>();
  std::vector<NamedStat>& stats = collective->stats;
  // NCCL's own range has the stats as they are, and PyTorch's has its arguments.
  if (scope.track->line.kind == LineKind::kNvtx && scope.FindStat(stat::kCommunicator)) {
    scope.ForEachStat([&](const NamedStat& stat) { stats.push_back(stat); });
  } else {
    AddCollectiveStats([&](absl::string_view key) { return scope.FindStat(key); }, stats);
    if (stats.empty() || stats[0].key != stat::kCollective) return nullptr;
    for (const absl::string_view key : kGroupArguments) {
      if (const auto value = scope.FindStat(key)) stats.push_back({key, *value});
    }
  }
  for (NamedStat& stat : stats) {
    stat.key = collective->texts.emplace_back(stat.key);
    if (stat.value.is_text()) stat.value.text = collective->texts.emplace_back(stat.value.text);
  }
  return collective;
}

void TorchLaunches::AddScope(const Event& scope, int64_t thread_id) {
  Thread& thread = ThreadAt(scope, thread_id);
  OpenScope open{thread.names.size(), scope.name().size(), scope.end_ps(),
                 scope.track->line.kind == LineKind::kNvtx, CollectiveOf(scope)};
  if (open.collective == nullptr && !thread.scopes.empty()) {
    open.collective = thread.scopes.back().collective;
  }
  thread.names += scope.name();
  thread.scopes.push_back(std::move(open));
}

std::shared_ptr<const TorchLaunches::Path> TorchLaunches::PathOf(const Thread& thread) {
  const std::vector<OpenScope>& scopes = thread.scopes;
  const size_t depth = std::min(scopes.size(), kMaxLaunchLevels);
  absl::string_view nvtx_range;
  path_key_.clear();
  const auto add_to_key = [&](const OpenScope& scope) {
    const absl::string_view name = thread.NameOf(scope);
    if (scope.is_nvtx) nvtx_range = name;
    path_key_.append(name.data(), name.size());
    path_key_ += scope.is_nvtx ? '\xFE' : '\xFF';  // Names are UTF-8, which has neither.
  };
  for (size_t i = 0; i < depth; ++i) add_to_key(scopes[i]);
  if (scopes.size() > depth) add_to_key(scopes.back());
  if (const auto found = paths_.find(path_key_); found != paths_.end()) return found->second;

  if (path_bytes_ += path_key_.size() + sizeof(Path); path_bytes_ > kMaxPathBytes) {
    paths_.clear();
    path_bytes_ = 0;
  }
  Path path{.nvtx_range = std::string(nvtx_range)};
  path.levels.reserve(depth);
  for (size_t i = 0; i < depth; ++i) path.levels.emplace_back(thread.NameOf(scopes[i]));
  if (!scopes.empty() && scopes.back().name_size > 0) {
    path.op = ParseOpName(thread.NameOf(scopes.back())).ForXProf();
  }
  return paths_[path_key_] = std::make_shared<const Path>(std::move(path));
}

void TorchLaunches::AddRuntimeCall(const Event& call, int64_t thread_id,
                                   std::optional<int64_t> step) {
  const Thread& thread = ThreadAt(call, thread_id);
  const std::optional<StatValue> id = call.FindStat(stat::kCorrelationId);
  if (!id) return;
  launches_.Put(id->bits,
                {.path = PathOf(thread),
                 .collective = thread.scopes.empty() ? nullptr : thread.scopes.back().collective,
                 .step = step,
                 .is_of_graph = absl::StrContains(call.name(), "GraphLaunch")});
}

void TorchLaunches::Annotate(const Event& event, uint64_t correlation,
                             std::vector<NamedStat>& stats) {
  const Launch& launch = *launches_.Find(correlation);
  const auto add_if_absent = [&](const NamedStat& stat) {
    if (!event.FindStat(stat.key)) stats.push_back(stat);
  };
  if (launch.is_of_graph) add_if_absent({stat::kGraphId, StatValue::Int(kUnnamedGraphId)});
  // Kineto copies only some of a collective's arguments to its kernel, and before 2023 none.
  if (launch.collective != nullptr &&
      (event.FindStat(stat::kCollective) || absl::StrContains(event.name(), "ccl"))) {
    for (const NamedStat& stat : launch.collective->stats) add_if_absent(stat);
  }
  // A trace that planetrace exported has the rest already.
  if (event.FindStat(level_keys_[0]) || event.FindStat(stat::kStepNumber)) return;
  const Path& path = *launch.path;
  for (size_t i = 0; i < path.levels.size(); ++i) {
    stats.push_back({level_keys_[i], StatValue::Text(path.levels[i])});
  }
  if (!path.op.empty()) stats.push_back({stat::kTfOp, StatValue::Text(path.op)});
  if (!path.nvtx_range.empty()) {
    stats.push_back({stat::kNvtxRange, StatValue::Text(path.nvtx_range)});
  }
  if (launch.step) stats.push_back({stat::kStepNumber, StatValue::Int(*launch.step)});
}

}  // namespace planetrace
