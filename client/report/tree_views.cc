#include "absl/strings/str_cat.h"
#include "client/report/code_columns.h"
#include "client/report/views.h"
#include "proto/analysis/stable_names.h"
#include "proto/base/units.h"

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
                   {"p99", Unit::kTime},
                   {"max", Unit::kTime}};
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
         node.calls.PercentileNs(50), node.calls.PercentileNs(99), node.calls.max_ns()});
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
                   {"device", Unit::kTime, Column::kCompared, /*is_optional=*/true},
                   {"self_device", Unit::kTime, Column::kDetail},
                   {"mean", Unit::kTime, Column::kCompared},
                   {"p50", Unit::kTime},
                   {"p99", Unit::kTime},
                   {"max", Unit::kTime}};
  std::vector<SampleFigures> figures;
  if (is_code) {
    table.columns.push_back({"gradient", Unit::kTime, Column::kPlain, /*is_optional=*/true});
    for (Column& column : CodeColumns()) table.columns.push_back(std::move(column));
    figures = SampleFiguresOf(profile);
  }
  // Only timed calls say which frame launched a kernel.
  const bool shows_device = !is_code || tree.HasCalls();
  const SampleFigures no_samples;

  absl::flat_hash_map<std::pair<NameId, Kind>, std::string> aliases;
  std::vector<int> row_of(tree.size(), kNoParent);
  for (NodeId id = kRoot + 1; id < tree.size(); ++id) {
    const Node& node = tree[id];
    const Subtree& sum = sums[id];
    const SampleFigures& sampled = figures.empty() ? no_samples : figures[id];
    if (sum.calls == 0 && sampled.untimed_ns == 0 && (sum.device_ps == 0 || !shows_device))
      continue;
    const double total_ns = ToNs(sum.host_ps) + sampled.untimed_ns;
    const double self_ns = ToNs(node.self_ps) + (is_code ? profile.samples.SelfNsOf(id) : 0);
    // Samples do not say how many calls there were.
    const bool is_counted = node.calls.count() > 0 || sampled.untimed_ns == 0;
    row_of[id] = static_cast<int>(table.rows.size());
    const std::string label = profile.LabelOf(node);
    TableRow& row = table.AddRow(
        label, {label, is_counted ? static_cast<double>(node.calls.count()) : kBlank, total_ns,
                self_ns, ToNs(sum.device_ps), ToNs(node.device_ps), node.calls.mean_ns(),
                node.calls.PercentileNs(50), node.calls.PercentileNs(99), node.calls.max_ns()});
    if (is_code) {
      row.cells.push_back(ToNs(sum.gradient_ps));
      AddCodeCells(profile, id, sampled, /*is_timed=*/sum.calls > 0, table);
    }
    row.parent = row_of[node.parent];
    const auto [alias, is_new] = aliases.try_emplace(std::pair(node.name, node.kind));
    if (is_new) alias->second = is_code ? FrameAlias(label) : analysis::StableName(label);
    row.alias = alias->second;
    row.weight = row.time_ns = std::max(total_ns, ToNs(sum.device_ps));
  }
  return table;
}

}  // namespace

Table OpsTable(const Profile& profile) {
  return FlatTable(
      profile, profile.ops,
      {.key = "ops",
       .title = "Operators by type",
       .why_empty = profile.is_all_history
                        ? "The history holds no operators."
                        : "No operators were recorded. PyTorch's are only while --torch is "
                          "given and the job runs some."},
      "on");
}

Table KernelsTable(const Profile& profile) {
  return FlatTable(
      profile, profile.kernels,
      {.key = "kernels",
       .title = "Kernels and copies",
       .why_empty = profile.is_all_history
                        ? "The history holds no GPU work."
                        : "No GPU work was recorded. If some was expected, `planetrace "
                          "doctor` says why."},
      "kind");
}

Table ScopesTable(const Profile& profile) {
  return TreeTable(
      profile, profile.scopes,
      {.key = "scopes",
       .title = "Scopes",
       .why_empty = profile.is_all_history
                        ? "No scopes were recorded. The history holds only planetrace scopes of "
                          "the level COARSE."
                        : "No scopes were recorded. They are the job's NVTX ranges and "
                          "planetrace scopes, and the operators that --torch records."});
}

Table CodeTable(const Profile& profile) {
  const bool is_sampled = !profile.code.HasCalls() && !profile.samples.times().empty();
  return TreeTable(
      profile, profile.code,
      {.key = "code",
       .title = is_sampled ? "Stacks, from samples" : "Python stacks",
       .why_empty = "No stacks were recorded, neither samples nor timed calls. A capture "
                    "samples them unless it has --no-samples, or a process's notes in "
                    "session.json say why it could not."});
}

std::vector<std::string> NotesOnCode(const Profile& profile) {
  std::vector<std::string> notes;
  if (const size_t count = profile.idle_threads; count > 0) {
    notes.push_back(
        absl::StrCat(Plural(count, "thread that only idles is", "threads that only idle are"),
                     " folded away: --idle shows ", count == 1 ? "it." : "them."));
  }
  // A kernel is launched in microseconds, and the nearest sample is milliseconds away. It would
  // mostly find the line that later waits for the GPU.
  if (!profile.code.HasCalls() && !profile.samples.times().empty() && profile.kernels.HasCalls()) {
    notes.emplace_back(
        "GPU time is not charged to stacks: only timed calls show which line launched a kernel.");
  }
  return notes;
}

}  // namespace planetrace::report
