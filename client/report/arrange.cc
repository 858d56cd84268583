#include "client/report/arrange.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/report/condense.h"
#include "re2/re2.h"

namespace planetrace::report {
namespace {

// The rows that pass the filters. Each one's parent becomes its nearest ancestor that does.
std::vector<int> FilterRows(const Arrangement& how, Table& table) {
  struct Place {
    bool is_started = false;
    bool is_trimmed = false;
    int shown_ancestor = kNoParent;
    int depth = 0;
  };
  std::vector<Place> below(table.rows.size());
  std::vector<int> shown;
  for (int i = 0; i < std::ssize(table.rows); ++i) {
    TableRow& row = table.rows[i];
    const std::string& name = table.NameOf(row);
    Place& place = below[i] = row.parent == kNoParent ? Place{} : below[row.parent];
    place.is_started = place.is_started || how.start.empty() || how.start.Match(name);
    if (!place.is_started || place.is_trimmed) continue;
    place.is_trimmed = how.trim.Match(name);
    if (how.hide.Match(name) || (!how.show.empty() && !how.show.Match(name)) ||
        row.time_ns < how.min_time_ns || (how.max_depth > 0 && place.depth >= how.max_depth)) {
      continue;
    }
    row.parent = std::exchange(place.shown_ancestor, i);
    ++place.depth;
    shown.push_back(i);
  }
  return shown;
}

// Texts and numbers that only label a row go up; amounts go down, and blanks come last.
void SortRows(const Table& table, int column, std::vector<int>& order) {
  const Unit unit = column < 0 ? Unit::kTime : table.columns[column].unit;
  const auto amount = [&](int row) {
    double value = column < 0 ? table.rows[row].weight : table.rows[row].cells[column];
    if (unit == Unit::kTimeParts && !std::isnan(value)) value = table.PartsOf(value)[0].ns;
    return std::isnan(value) ? -HUGE_VAL : unit == Unit::kNumber ? -value : value;
  };
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
    if (!IsText(unit)) return amount(a) > amount(b);
    return table.TextOf(table.rows[a].cells[column]) < table.TextOf(table.rows[b].cells[column]);
  });
}

void KeepTop(const Table& table, size_t top, std::vector<int>& order) {
  if (top == 0 || order.size() <= top) return;
  std::vector<bool> is_kept(table.rows.size());
  for (size_t i = 0; i < top; ++i) {
    for (int at = order[i]; at != kNoParent && !is_kept[at]; at = table.rows[at].parent) {
      is_kept[at] = true;
    }
  }
  std::erase_if(order, [&](int row) { return !is_kept[row]; });
}

std::vector<TableRow> TakeDepthFirst(std::vector<TableRow>& rows, const std::vector<int>& order) {
  // Children are linked last to first, so that a stack hands them back first to last.
  std::vector<int> last_child(rows.size() + 1, kNoParent);
  std::vector<int> previous_sibling(rows.size());
  for (const int row : order) {
    previous_sibling[row] = std::exchange(last_child[rows[row].parent + 1], row);
  }
  std::vector<TableRow> result;
  result.reserve(order.size());
  std::vector<std::pair<int, int>> pending;  // A row, and where its parent went.
  const auto push_children = [&](int row, int place) {
    for (int child = last_child[row + 1]; child != kNoParent; child = previous_sibling[child]) {
      pending.emplace_back(child, place);
    }
  };
  push_children(kNoParent, kNoParent);
  while (!pending.empty()) {
    const auto [row, parent] = pending.back();
    pending.pop_back();
    push_children(row, static_cast<int>(result.size()));
    result.push_back(std::move(rows[row]));
    result.back().parent = parent;
  }
  return result;
}

}  // namespace

absl::StatusOr<Patterns> Patterns::Compile(const std::vector<std::string>& expressions) {
  Patterns patterns;
  for (const std::string& text : expressions) {
    auto expression = std::make_shared<const RE2>(text, RE2::Quiet);
    if (!expression->ok()) {
      return absl::InvalidArgumentError(
          absl::StrCat("'", text, "' is not a regular expression: ", expression->error()));
    }
    patterns.expressions_.push_back(std::move(expression));
  }
  return patterns;
}

bool Patterns::Match(const std::string& name) const {
  return std::any_of(expressions_.begin(), expressions_.end(),
                     [&](const auto& expression) { return RE2::PartialMatch(name, *expression); });
}

void Arrange(const Arrangement& arrangement, Table& table) {
  if (arrangement.condenses && arrangement.top > 0) {
    Arrangement filters = arrangement;
    filters.top = 0;
    Arrange(filters, table);
    if (table.rows.size() > arrangement.top) Condense(arrangement.top, table);
    return Arrange({.top = arrangement.top}, table);
  }
  std::vector<int> order = FilterRows(arrangement, table);
  if (order.empty() && !table.rows.empty()) table.why_empty = "No row passes the filters.";
  SortRows(table, table.Find(arrangement.order_by), order);
  const size_t passed = order.size();
  KeepTop(table, arrangement.top, order);
  table.omitted += passed - order.size();
  table.rows = TakeDepthFirst(table.rows, order);

  const std::vector<std::string> texts = std::exchange(table.texts, {});
  for (TableRow& row : table.rows) {
    for (size_t i = 0; i < row.cells.size(); ++i) {
      if (!IsText(table.columns[i].unit)) continue;
      row.cells[i] = table.AddText(texts[static_cast<size_t>(row.cells[i])]);
    }
  }
}

}  // namespace planetrace::report
