#include "client/report/baseline.h"

#include <algorithm>
#include <array>

#include "absl/container/flat_hash_map.h"

namespace planetrace::report {
namespace {

// Only amounts that add up are known to be 0 on the side that lacks a row. If the other side's is
// blank, as the count of a sampled row is, then neither is known.
double AbsentValue(const Column& column, double other_side) {
  const bool adds_up = column.name == "count" || column.name == "total" || column.name == "self" ||
                       column.name == "device";
  return adds_up && !std::isnan(other_side) ? 0 : kBlank;
}

int AddVanishedRow(const Table& baseline, const TableRow& old, int parent, Table& table) {
  TableRow row{.parent = parent};
  for (size_t i = 0; i < table.columns.size(); ++i) {
    const Column& column = table.columns[i];
    row.cells.push_back(IsText(column.unit) ? table.AddText(baseline.TextOf(old.cells[i]))
                        : column.unit == Unit::kNumber || column.unit == Unit::kBytes
                            ? old.cells[i]
                            : AbsentValue(column, old.cells[i]));
  }
  table.rows.push_back(std::move(row));
  return static_cast<int>(table.rows.size() - 1);
}

// The rows under each row, at its index plus one, so that the roots come first.
std::vector<std::vector<int>> ChildrenOf(const Table& table) {
  std::vector<std::vector<int>> children(table.rows.size() + 1);
  for (int i = 0; i < std::ssize(table.rows); ++i) children[table.rows[i].parent + 1].push_back(i);
  return children;
}

// The ways in which two rows can be the same, the surest first.
enum class Likeness { kIdentity, kAliasAndChildren, kAlias };

// One side of a comparison.
struct Side {
  explicit Side(const Table& rows_of)
      : table(rows_of), children(ChildrenOf(rows_of)), partners(rows_of.rows.size(), -1) {}

  std::pair<absl::string_view, size_t> KeyOf(int row, Likeness likeness) const {
    if (likeness == Likeness::kIdentity) return {table.rows[row].identity, 0};
    size_t children_hash = 0;
    if (likeness == Likeness::kAliasAndChildren) {
      for (const int child : children[row + 1]) {
        children_hash += std::hash<std::string>()(table.rows[child].alias);
      }
    }
    return {table.rows[row].alias, children_hash};
  }

  const Table& table;
  std::vector<std::vector<int>> children;
  std::vector<int> partners;  // The other side's row for each, or -1.
};

// Rows that share an alias, like the cells of a notebook, pair up in the order in which they first
// ran, provided that both sides have as many.
void PairChildren(Likeness likeness, int old_parent, Side& old, int parent, Side& now) {
  absl::flat_hash_map<std::pair<absl::string_view, size_t>, std::array<std::vector<int>, 2>> alike;
  const auto gather = [&](const Side& side, int of, size_t index) {
    for (const int row : side.children[of + 1]) {
      if (side.partners[row] < 0) alike[side.KeyOf(row, likeness)][index].push_back(row);
    }
  };
  gather(old, old_parent, 0);
  gather(now, parent, 1);
  for (const auto& [key, rows] : alike) {
    if (likeness != Likeness::kIdentity &&
        (key.first.empty() || rows[0].size() != rows[1].size())) {
      continue;
    }
    for (size_t i = 0; i < std::min(rows[0].size(), rows[1].size()); ++i) {
      old.partners[rows[0][i]] = rows[1][i];
      now.partners[rows[1][i]] = rows[0][i];
    }
  }
}

// The baseline's row for each of the table's, or -1. Rows that only the baseline has are added.
std::vector<int> PairRows(const Table& baseline, Table& table) {
  Side old(baseline);
  Side now(table);
  for (int row = kNoParent; row < std::ssize(baseline.rows); ++row) {
    const int partner = row == kNoParent ? kNoParent : old.partners[row];
    if (row != kNoParent && partner < 0) continue;
    for (const Likeness likeness :
         {Likeness::kIdentity, Likeness::kAliasAndChildren, Likeness::kAlias}) {
      PairChildren(likeness, row, old, partner, now);
    }
  }
  for (int row = 0; row < std::ssize(baseline.rows); ++row) {
    if (old.partners[row] >= 0) continue;
    const int parent = baseline.rows[row].parent;
    old.partners[row] =
        AddVanishedRow(baseline, baseline.rows[row],
                       parent == kNoParent ? kNoParent : old.partners[parent], table);
    now.partners.push_back(row);
  }
  return std::move(now.partners);
}

std::vector<Column> ColumnsWithBaseline(const std::vector<Column>& own, bool per_step) {
  std::vector<Column> columns;
  for (const Column& column : own) {
    const bool is_amount =
        !IsText(column.unit) && column.unit != Unit::kNumber && column.unit != Unit::kBytes;
    columns.push_back(column);
    if (column.use != Column::kCompared) {
      if (is_amount) columns.back().use = Column::kDetail;
      continue;
    }
    const bool is_time = column.unit == Unit::kTime;
    columns.push_back({"baseline_" + column.name, column.unit, Column::kPlain, column.is_optional});
    if (is_time) {
      columns.push_back(
          {column.name + "_change", Unit::kTimeChange, Column::kPlain, column.is_optional});
    }
    // A time and its change say it all.
    if (is_time && column.name != "total") columns[columns.size() - 2].use = Column::kDetail;
  }
  if (per_step) columns.push_back({"change_per_step", Unit::kTimeChange});
  return columns;
}

}  // namespace

void JoinBaseline(const Table& baseline, const StepCounts& steps, Table& table) {
  const std::vector<int> partners = PairRows(baseline, table);
  const bool has_totals = table.Find("self") >= 0;
  const bool per_step = has_totals && steps.now > 0 && steps.before > 0;
  const StepCounts divisors = per_step ? steps : StepCounts{1, 1};
  for (size_t r = 0; r < table.rows.size(); ++r) {
    TableRow& row = table.rows[r];
    const TableRow* old = partners[r] < 0 ? nullptr : &baseline.rows[partners[r]];
    std::vector<double> cells;
    double moved_ns = 0;
    for (size_t i = 0; i < table.columns.size(); ++i) {
      const Column& column = table.columns[i];
      const double now = row.cells[i];
      cells.push_back(now);
      if (column.use != Column::kCompared) continue;
      const double before = old == nullptr ? AbsentValue(column, now) : old->cells[i];
      cells.push_back(before);
      if (column.unit == Unit::kTime) cells.push_back(now - before);
      const double change_ns = now / divisors.now - before / divisors.before;
      const bool is_total = column.name == "total" || column.name == "device";
      if (is_total && std::abs(change_ns) > std::abs(moved_ns)) moved_ns = change_ns;
    }
    if (per_step) cells.push_back(moved_ns);
    row.cells = std::move(cells);
    if (has_totals) row.weight = std::abs(moved_ns);
    row.has_shrunk = moved_ns < 0;
    if (old == nullptr) continue;
    row.time_ns = std::max(row.time_ns, old->time_ns);
    row.is_estimate = row.is_estimate || old->is_estimate;
  }
  table.columns = ColumnsWithBaseline(table.columns, per_step);
}

}  // namespace planetrace::report
