#include "client/import/torch_launches.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/import/torch_collective.h"
#include "proto/xplane/op_name.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

// The driver's queues hold far fewer launches than this.
constexpr size_t kRememberedLaunches = 1 << 16;
constexpr size_t kMaxLaunchLevels = 64;
// Stands for the id of a graph that the trace does not name. Readers take 0 for no graph at all.
constexpr int64_t kUnnamedGraphId = UINT32_MAX;

}  // namespace

TorchLaunches::TorchLaunches() : launches_(kRememberedLaunches) {
  for (size_t i = 0; i < kMaxLaunchLevels; ++i) {
    level_keys_.push_back(absl::StrCat(stat::kLevelPrefix, i));
  }
}

std::vector<TorchLaunches::OpenScope>& TorchLaunches::ScopesAt(const Event& event, int64_t thread) {
  std::vector<OpenScope>& scopes = scopes_[thread];
  while (!scopes.empty() && scopes.back().end_ps <= event.start_ps) scopes.pop_back();
  return scopes;
}

void TorchLaunches::AddScope(const Event& scope, int64_t thread) {
  std::vector<OpenScope>& scopes = ScopesAt(scope, thread);
  OpenScope open{scope.name(), scope.end_ps(), scopes.empty() ? nullptr : scopes.back().collective};
  if (scope.name() == "record_param_comms" || absl::StartsWith(scope.name(), "nccl:")) {
    const auto collective = std::make_shared<Collective>();
    std::vector<NamedStat>& stats = collective->stats;
    AddCollectiveStats([&](absl::string_view key) { return scope.FindStat(key); }, stats);
    if (!stats.empty() && stats[0].key == stat::kCollective) {
      for (const absl::string_view key : kGroupArguments) {
        if (const auto value = scope.FindStat(key)) stats.push_back({key, *value});
      }
      for (NamedStat& stat : stats) {
        if (stat.value.is_text()) stat.value.text = collective->texts.emplace_back(stat.value.text);
      }
      open.collective = collective;
    }
  }
  scopes.push_back(std::move(open));
}

void TorchLaunches::AddRuntimeCall(const Event& call, int64_t thread, std::optional<int64_t> step) {
  const std::vector<OpenScope>& scopes = ScopesAt(call, thread);
  const std::optional<StatValue> id = call.FindStat(stat::kCorrelationId);
  if (!id) return;
  Launch launch;
  for (size_t i = 0; i < std::min(scopes.size(), kMaxLaunchLevels); ++i) {
    launch.levels.push_back(scopes[i].name);
  }
  if (!scopes.empty()) {
    launch.innermost = scopes.back().name;
    launch.collective = scopes.back().collective;
  }
  launch.step = step;
  launch.is_of_graph = absl::StrContains(call.name(), "GraphLaunch");
  launches_.Put(id->bits, std::move(launch));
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
  for (size_t i = 0; i < launch.levels.size(); ++i) {
    stats.push_back({level_keys_[i], StatValue::Text(launch.levels[i])});
  }
  if (!launch.innermost.empty()) {
    op_ = ParseOpName(launch.innermost).ForXProf();
    stats.push_back({stat::kTfOp, StatValue::Text(op_)});
  }
  if (launch.step) stats.push_back({stat::kStepNumber, StatValue::Int(*launch.step)});
}

}  // namespace planetrace
