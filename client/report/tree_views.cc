#include "absl/strings/str_cat.h"
#include "client/report/views.h"
#include "proto/analysis/stable_names.h"

namespace planetrace::report {
namespace {

const char* KindName(Kind kind) {
  switch (kind) {
    case Kind::kHost:
      return "host";
    case Kind::kDevice:
      return "device";
    case Kind::kCommunication:
      return "communication";
    case Kind::kCopy:
      return "copy";
    default:
      return "compute";
  }
}

Table FlatTable(const Profile& profile, const Tree& tree, Table table, const char* kind_column) {
  const bool is_ops = &tree == &profile.ops;
  table.columns = {{"name", Unit::kName},
                   {kind_column},
                   {"count", Unit::kCount, Column::kCompared},
                   {"total", Unit::kTime, Column::kCompared},
                   {"self", Unit::kTime, is_ops ? Column::kPlain : Column::kDetail},
                   {"share", Unit::kShare},
                   {"mean", Unit::kTime, Column::kCompared},
                   {"p50", Unit::kTime},
                   {"p99", Unit::kTime}};
  SumPs host_ps = 0;
  SumPs device_ps = 0;
  for (NodeId id = kRoot + 1; id < tree.size(); ++id) {
    (tree[id].kind == Kind::kHost ? host_ps : device_ps) += tree[id].self_ps;
  }
  for (NodeId id = kRoot + 1; id < tree.size(); ++id) {
    const Node& node = tree[id];
    if (node.calls.count() == 0) continue;
    const std::string& name = profile.names[node.name];
    const double self_ns = ToNs(node.self_ps);
    TableRow& row = table.AddRow(
        absl::StrCat(KindName(node.kind), " ", name),
        {name, KindName(node.kind), node.calls.count(), node.calls.total_ns(), self_ns,
         self_ns / ToNs(node.kind == Kind::kHost ? host_ps : device_ps), node.calls.mean_ns(),
         node.calls.PercentileNs(50), node.calls.PercentileNs(99)});
    row.alias = absl::StrCat(KindName(node.kind), " ", analysis::StableName(name));
    row.time_ns = node.calls.total_ns();
    row.weight = self_ns;
  }
  return table;
}

struct Subtree {
  int64_t calls = 0;
  SumPs host_ps = 0;
  SumPs device_ps = 0;
  SumPs gradient_ps = 0;

  void operator+=(const Subtree& other) {
    calls += other.calls;
    host_ps += other.host_ps;
    device_ps += other.device_ps;
    gradient_ps += other.gradient_ps;
  }
};

std::vector<Subtree> SumSubtrees(const Tree& tree) {
  std::vector<Subtree> sums(tree.size());
  std::vector<bool> in_gradient(tree.size());
  for (NodeId id = kRoot + 1; id < tree.size(); ++id) {
    const Node& node = tree[id];
    in_gradient[id] = node.kind == Kind::kGradient || in_gradient[node.parent];
    const SumPs host_ps = node.self_ps - node.overlap_ps;
    sums[id] = {node.calls.count(), host_ps, node.device_ps, in_gradient[id] ? host_ps : 0};
  }
  tree.SumUpwards(sums);
  return sums;
}

// An edit above a function moves its line, and another checkout moves its file.
std::string FrameAlias(const std::string& label) {
  const analysis::FrameName frame =
      analysis::ParseFrameName(ShortFrameName(analysis::StableName(label)));
  return frame.file.empty() ? frame.function : absl::StrCat(frame.file, " ", frame.function);
}

Table TreeTable(const Profile& profile, const Tree& tree, Table table) {
  const bool is_code = &tree == &profile.code;
  const std::vector<Subtree> sums = SumSubtrees(tree);
  table.is_tree = true;
  table.columns = {{"name", is_code ? Unit::kFrame : Unit::kName},
                   {"count", Unit::kCount, Column::kCompared},
                   {"total", Unit::kTime, Column::kCompared},
                   {"self", Unit::kTime},
                   {"device", Unit::kTime, Column::kCompared},
                   {"self_device", Unit::kTime, Column::kDetail},
                   {"mean", Unit::kTime, Column::kCompared},
                   {"p50", Unit::kTime},
                   {"p99", Unit::kTime}};
  if (is_code) table.columns.push_back({"gradient", Unit::kTime});
  if (is_code && !tree.HasCalls()) return table;

  absl::flat_hash_map<std::pair<NameId, Kind>, std::string> aliases;
  std::vector<int> row_of(tree.size(), kNoParent);
  for (NodeId id = kRoot + 1; id < tree.size(); ++id) {
    const Node& node = tree[id];
    const Subtree& sum = sums[id];
    if (sum.calls == 0 && sum.device_ps == 0) continue;
    row_of[id] = static_cast<int>(table.rows.size());
    const std::string label = profile.LabelOf(node);
    TableRow& row = table.AddRow(
        label, {label, node.calls.count(), ToNs(sum.host_ps), ToNs(node.self_ps),
                ToNs(sum.device_ps), ToNs(node.device_ps), node.calls.mean_ns(),
                node.calls.PercentileNs(50), node.calls.PercentileNs(99), ToNs(sum.gradient_ps)});
    row.cells.resize(table.columns.size());
    row.parent = row_of[node.parent];
    const auto [alias, is_new] = aliases.try_emplace(std::pair(node.name, node.kind));
    if (is_new) alias->second = is_code ? FrameAlias(label) : analysis::StableName(label);
    row.alias = alias->second;
    row.weight = row.time_ns = ToNs(std::max(sum.host_ps, sum.device_ps));
  }
  return table;
}

}  // namespace

Table OpsTable(const Profile& profile) {
  return FlatTable(profile, profile.ops,
                   {.key = "ops",
                    .title = "Operators by type",
                    .why_empty = "No operators were recorded. For PyTorch, capture with --torch."},
                   "on");
}

Table KernelsTable(const Profile& profile) {
  return FlatTable(profile, profile.kernels,
                   {.key = "kernels",
                    .title = "Kernels and copies",
                    .why_empty = "No GPU work was recorded. If some was expected, `planetrace "
                                 "doctor` says why."},
                   "kind");
}

Table ScopesTable(const Profile& profile) {
  return TreeTable(profile, profile.scopes,
                   {.key = "scopes",
                    .title = "Scopes",
                    .why_empty = "No scopes were recorded. Mark some with NVTX or the planetrace "
                                 "API, or capture with --torch."});
}

Table CodeTable(const Profile& profile) {
  return TreeTable(profile, profile.code,
                   {.key = "code",
                    .title = "Python stacks",
                    .why_empty = "No Python frames were recorded. Capture with --python."});
}

}  // namespace planetrace::report
