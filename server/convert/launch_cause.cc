#include "server/convert/launch_cause.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/xplane/op_name.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

enum Part { kScopesPart, kStepPart, kCollectivePart };
constexpr size_t kMaxInheritedStats = 192;

bool IsStep(const ScopeHistory::Scope& scope) {
  return scope.kind == LineKind::kSteps ||
         std::any_of(scope.stats.begin(), scope.stats.end(),
                     [](const NamedStat& stat) { return stat.key == stat::kStepNumber; });
}

// Roots and flows belong to the scope itself, and the rest the device event has its own of.
bool IsInheritable(absl::string_view key) {
  return !(key.size() <= 3 && absl::StartsWith(key, "_")) && key != stat::kCorrelationId &&
         key != stat::kDeviceId && key != stat::kContextId && key != stat::kCut;
}

// NCCL does not report every collective. The kernel of one that it passes over must not take the
// identity of a neighbour, and its name, like ncclDevKernel_AllReduce_Sum_f32_RING_LL, gives it
// away.
bool CanRun(absl::string_view kernel, absl::string_view collective) {
  constexpr std::pair<absl::string_view, absl::string_view> kCollectivesOfKernel[] = {
      {"Kernel_AllReduce", "AllReduce"},         {"Kernel_AllGatherV", "Broadcast AllGatherV"},
      {"Kernel_AllGather", "AllGather"},         {"Kernel_Broadcast", "Broadcast"},
      {"Kernel_ReduceScatter", "ReduceScatter"}, {"Kernel_Reduce", "Reduce"},
      {"Kernel_SendRecv", "Send Recv AllToAll"}};
  for (const auto& [mark, collectives] : kCollectivesOfKernel) {
    if (!absl::StrContains(kernel, mark)) continue;
    return absl::c_linear_search(absl::StrSplit(collectives, ' '), collective);
  }
  return true;
}

// Inductor opens a range for each of its kernels only under PyTorch's own profiler.
bool IsCompiledRegion(const ScopeHistory::Scope& scope) {
  return absl::StartsWith(scope.name, "Torch-Compiled Region") ||
         absl::StartsWith(scope.name, "CompiledFunction") ||
         absl::StartsWith(scope.name, "## Call CompiledFxGraph");
}

std::optional<absl::string_view> TextOf(const ScopeHistory::Scope& scope, absl::string_view key) {
  for (const NamedStat& stat : scope.stats) {
    if (stat.key == key && stat.value.is_text()) return stat.value.text;
  }
  return std::nullopt;
}

}  // namespace

// True if it changed.
bool LaunchCause::LoadPart(int part, ScopeHistory::Context wanted) {
  if (std::exchange(contexts_[part], wanted) == wanted) return false;
  is_known_[part] = history_.Load(wanted, stacks_[part]);
  std::deque<ScopeHistory::Scope>& scopes = stacks_[part].scopes;
  if (!is_known_[part]) scopes.clear();
  std::erase_if(scopes, [this](const auto& scope) { return !selection_.Covers(scope.needs); });
  for (ScopeHistory::Scope& scope : scopes) {
    std::erase_if(scope.stats, [&](const NamedStat& stat) {
      return selection_.OmittedStat(scope.needs) == stat.key;
    });
  }
  return true;
}

bool LaunchCause::Find(uint32_t thread_id, int64_t time_ns, absl::string_view nccl_kernel) {
  bool has_changed = LoadPart(kScopesPart, history_.ScopesAt(thread_id, time_ns));
  has_changed |= LoadPart(kStepPart, history_.StepAt(time_ns));
  has_changed |= LoadPart(kCollectivePart,
                          nccl_kernel.empty() ? 0 : history_.CollectiveAt(thread_id, time_ns));
  if (has_collective() && !CanRun(nccl_kernel, stacks_[kCollectivePart].scopes[0].name)) {
    has_changed |= LoadPart(kCollectivePart, 0);
  }
  if (has_changed) Describe();
  return is_known_[kScopesPart];
}

bool LaunchCause::has_collective() const { return !stacks_[kCollectivePart].scopes.empty(); }

void LaunchCause::Inherit(const NamedStat& stat) {
  if (stat.key == stat::kTfOp && stat.value.is_text()) {
    op_.assign(stat.value.text.data(), stat.value.text.size());
    return;
  }
  if (!IsInheritable(stat.key)) return;
  const auto same = std::find_if(stats_.begin(), stats_.end(),
                                 [&](const NamedStat& other) { return other.key == stat.key; });
  if (same != stats_.end()) {
    same->value = stat.value;
  } else if (stats_.size() < kMaxInheritedStats) {
    stats_.push_back(stat);
  }
}

// The innermost instruction's path, below the prefix of its program.
bool LaunchCause::FindXlaOp() {
  absl::string_view prefix;
  absl::string_view path;
  for (const ScopeHistory::Scope& scope : stacks_[kScopesPart].scopes) {
    if (TextOf(scope, stat::kHloInstruction)) {
      path = scope.name;
    } else if (const auto module = TextOf(scope, stat::kHloModule)) {
      prefix = TextOf(scope, stat::kXlaPrefix).value_or(*module);
      path = {};
    }
  }
  if (path.empty()) return false;
  const std::string name = absl::StrCat(prefix, prefix.empty() ? "" : "/", path);
  // Old releases of JAX follow a primitive with its parameters, in brackets.
  absl::string_view primitive = path.substr(0, path.find('['));
  primitive.remove_prefix(primitive.rfind('/') + 1);
  op_ = OpName{OpKind::kUnknown, name, WithoutNumber(primitive)}.ForXProf();
  return true;
}

// The innermost scope that a framework named, or else the path of the job's own scopes.
void LaunchCause::FindOp() {
  const auto& scopes = stacks_[kScopesPart].scopes;
  for (auto scope = scopes.rbegin(); scope != scopes.rend(); ++scope) {
    // The operator around it, such as autograd's engine, is not what a compiled graph's kernels do.
    if (IsCompiledRegion(*scope)) break;
    if (const OpName op = ParseOpName(scope->name); op.kind != OpKind::kUnknown) {
      op_ = op.ForXProf();
      return;
    }
  }
  std::string path;
  absl::string_view innermost;
  for (const ScopeHistory::Scope& scope : scopes) {
    if (IsStep(scope) || scope.name.empty()) continue;
    absl::StrAppend(&path, path.empty() ? "" : "/", scope.name);
    innermost = scope.name;
  }
  if (!path.empty()) op_ = OpName{OpKind::kUnknown, path, innermost}.ForXProf();
}

void LaunchCause::Describe() {
  ++version_;
  stats_.clear();
  op_.clear();
  // A launch on another thread, such as autograd's, still belongs to the step that is under way.
  for (const ScopeHistory::Scope& step : stacks_[kStepPart].scopes) {
    for (const NamedStat& stat : step.stats) {
      if (stat.key == stat::kStepNumber) Inherit(stat);
    }
  }
  size_t level = 0;
  for (const ScopeHistory::Scope& scope : stacks_[kScopesPart].scopes) {
    if (scope.kind == LineKind::kSteps) continue;
    if (level == level_keys_.size()) level_keys_.push_back(absl::StrCat(stat::kLevelPrefix, level));
    Inherit({level_keys_[level++], StatValue::Text(scope.name)});
    if (scope.kind == LineKind::kNvtx) Inherit({stat::kNvtxRange, StatValue::Text(scope.name)});
    for (const NamedStat& stat : scope.stats) Inherit(stat);
  }
  for (const ScopeHistory::Scope& collective : stacks_[kCollectivePart].scopes) {
    for (const NamedStat& stat : collective.stats) Inherit(stat);
  }
  const auto& scopes = stacks_[kScopesPart].scopes;
  is_compiled_region_ = !scopes.empty() && IsCompiledRegion(scopes.back());
  if (op_.empty() && !FindXlaOp()) FindOp();
}

}  // namespace planetrace
