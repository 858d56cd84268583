#include "client/report/code_text.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/diagnose/number_text.h"
#include "client/report/code_columns.h"
#include "client/report/formats.h"

namespace planetrace::report {
namespace {

// In the order of kActivityColumns.
constexpr const char* kActivityHeadings[] = {"running", "no core", "no GIL", "blocked"};
constexpr size_t kMaxPartsShown = 3;
constexpr size_t kMaxPartBytes = 60;
constexpr size_t kMaxRankListBytes = 20;
constexpr double kMinShownShare = 0.1;
constexpr double kNearlyAll = 0.95;

// "12 60%, 14 30%", or "12" if that is nearly all.
std::string LargestParts(const std::vector<Part>& parts, double all_ns) {
  std::vector<std::string> items;
  for (const Part& part : parts) {
    const double share = part.ns / all_ns;
    if (share < kMinShownShare || items.size() == kMaxPartsShown) break;
    items.push_back(Abridge(part.name, kMaxPartBytes) +
                    (share >= kNearlyAll ? "" : " " + PercentText(share)));
  }
  return absl::StrJoin(items, ", ");
}

// A caller's waits are those of its callees, so only the last row of a path repeats them.
std::string RemarkOn(const Table& table, const TableRow& row, double sampled_ns, bool is_leaf) {
  std::vector<std::string> items;
  const auto add = [&](const char* column, const char* words) {
    const std::string text = LargestParts(table.PartsOf(row.cells[table.Find(column)]), sampled_ns);
    if (!text.empty()) items.push_back(words + text);
  };
  add("lines", "line ");
  add("native", "in ");
  if (is_leaf) add("system_calls", "blocked in ");
  if (is_leaf) add("gil_holders", "GIL held by ");
  return items.empty() ? "" : absl::StrCat("  [", absl::StrJoin(items, "; "), "]");
}

// "0-3", or "0-3 (80% on 2)" if one rank has most of the time.
std::string RanksOfRow(const Table& table, const TableRow& row) {
  constexpr double kMinTopShare = 0.5;
  constexpr double kMinTopShareOfTwo = 0.7;
  std::string text = Abridge(table.TextOf(row.cells[table.Find("ranks")]), kMaxRankListBytes);
  const double top_rank = row.cells[table.Find("top_rank")];
  const double share = row.cells[table.Find("top_rank_share")];
  if (std::isnan(top_rank) || text.find_first_of(",-") == std::string::npos) return text;
  const bool is_two = text == absl::StrCat(top_rank, "-", top_rank + 1) ||
                      text == absl::StrCat(top_rank - 1, "-", top_rank);
  if (share >= (is_two ? kMinTopShareOfTwo : kMinTopShare)) {
    absl::StrAppend(&text, " (", PercentText(share), " on ", FormatNumber(top_rank, Unit::kNumber),
                    ")");
  }
  return text;
}

}  // namespace

CodeText CodeTextOf(Table code) {
  CodeText text{std::move(code)};
  Table& table = text.table;
  const auto any_row = [&](auto test) {
    return std::any_of(table.rows.begin(), table.rows.end(), test);
  };
  const int ranks = table.Find("ranks");
  const int first_activity = table.Find(kActivityColumns[0]);
  for (size_t r = 0; r < table.rows.size(); ++r) {
    TableRow& row = table.rows[r];
    const std::span activities =
        std::span(row.cells).subspan(first_activity, std::size(kActivityColumns));
    double sampled_ns = 0;
    for (const double ns : activities) sampled_ns += ns;
    const bool is_leaf =
        r + 1 == table.rows.size() || table.rows[r + 1].parent != static_cast<int>(r);
    text.remarks.push_back(RemarkOn(table, row, sampled_ns, is_leaf));
    for (double& cell : activities) cell /= sampled_ns;
    row.cells[ranks] = table.AddText(RanksOfRow(table, row));
  }

  const bool has_baseline = table.Find("baseline_total") >= 0;
  for (size_t i = 0; i < std::size(kActivityHeadings); ++i) {
    const size_t column = first_activity + i;
    const bool is_used = any_row([&](auto& row) { return row.cells[column] >= 0.005; });
    table.columns[column] = {kActivityHeadings[i], Unit::kShare,
                             is_used && !has_baseline ? Column::kPlain : Column::kDetail};
  }
  for (size_t i = 0; i < table.columns.size(); ++i) {
    const bool is_used = any_row([&](auto& row) {
      return IsText(table.columns[i].unit) ? !table.TextOf(row.cells[i]).empty()
                                           : !std::isnan(row.cells[i]);
    });
    if (!is_used && !IsName(table.columns[i].unit)) table.columns[i].use = Column::kDetail;
  }

  if (any_row([](auto& row) { return row.is_estimate; })) {
    text.legend.emplace_back("~ marks time that is estimated from samples.");
  }
  if (any_row([](auto& row) { return row.skipped_frames > 0; })) {
    text.legend.emplace_back("(+N) stands for N frames between a row and its caller.");
  }
  return text;
}

}  // namespace planetrace::report
