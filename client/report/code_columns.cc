#include "client/report/code_columns.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/analysis/code_origin.h"

namespace planetrace::report {
namespace {

const char* OriginOfNode(const Profile& profile, const Node& node) {
  const std::string& name = profile.names[node.name];
  if (node.kind == Kind::kNative) return SplitNativeName(name).library.empty() ? "" : kNativeOrigin;
  const auto [file, line, function] = analysis::ParseFrameName(name);
  // The methods that dataclasses and namedtuple generate have no file, like the code of `python
  // -c`.
  if (file == "<string>" && absl::EndsWith(function, "__")) return kStandardOrigin;
  if (file.empty()) return IsBuiltIn(name) ? kBuiltInOrigin : "";
  const analysis::CodeOrigin origin = analysis::OriginOfPythonFile(file);
  if (origin == analysis::CodeOrigin::kJob) return kJobOrigin;
  return origin == analysis::CodeOrigin::kPackage ? kPackageOrigin : kStandardOrigin;
}

// "0-3,8".
std::string RankListOf(const CodeRanks::Use& use) {
  std::vector<std::string> items;
  for (const auto& [first, last] : use.ranks) {
    items.push_back(first == last ? absl::StrCat(first) : absl::StrCat(first, "-", last));
  }
  if (use.has_more_ranks) items.emplace_back("...");
  return absl::StrJoin(items, ",");
}

// With no `names`, the keys are line numbers.
double AddShares(const TimeShares& shares, const Names* names, Table& table) {
  std::vector<Part> parts;
  for (const auto& [key, ns] : shares.LongestFirst()) {
    parts.push_back({names == nullptr ? absl::StrCat(key) : (*names)[key], std::round(ns)});
  }
  return table.AddParts(std::move(parts));
}

}  // namespace

std::vector<Column> CodeColumns() {
  std::vector<Column> columns = {{"ranks"},
                                 {"top_rank", Unit::kNumber, Column::kDetail},
                                 {"top_rank_share", Unit::kShare, Column::kDetail},
                                 {"origin", Unit::kText, Column::kDetail},
                                 {"source", Unit::kText, Column::kDetail},
                                 {"samples", Unit::kCount, Column::kDetail}};
  for (const char* name : kActivityColumns) columns.push_back({name, Unit::kTime, Column::kDetail});
  for (const char* name : {"lines", "system_calls", "gil_holders", "native"}) {
    columns.push_back({name, Unit::kTimeParts, Column::kDetail});
  }
  return columns;
}

void AddCodeCells(const Profile& profile, NodeId id, const SampleFigures& figures, bool is_timed,
                  Table& table) {
  TableRow& row = table.rows.back();
  row.is_estimate = figures.untimed_ns > 0;
  const CodeRanks::Use use = profile.code_ranks[id];
  const Node& node = profile.code[id];
  // Samples never end in a built-in, so it would show only those of the Python that it calls back.
  const bool has_samples = figures.samples > 0 && !IsBuiltIn(profile.names[node.name]);
  row.cells.insert(row.cells.end(),
                   {table.AddText(RankListOf(use)), use.top_rank < 0 ? kBlank : use.top_rank,
                    use.all_ns > 0 ? use.top_ns / use.all_ns : kBlank,
                    table.AddText(OriginOfNode(profile, node)),
                    table.AddText(!row.is_estimate ? "timed"
                                  : is_timed       ? "both"
                                                   : "samples"),
                    has_samples ? std::round(figures.samples) : kBlank});
  if (!has_samples) return row.cells.resize(table.columns.size(), kBlank);
  for (const double ns : figures.activity_ns) row.cells.push_back(std::round(ns));
  row.cells.push_back(AddShares(figures.lines, nullptr, table));
  for (const TimeShares* shares : {&figures.system_calls, &figures.gil_holders, &figures.native}) {
    row.cells.push_back(AddShares(*shares, &profile.names, table));
  }
}

}  // namespace planetrace::report
