#include "client/report/table.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "client/diagnose/number_text.h"
#include "proto/base/units.h"

namespace planetrace::report {
namespace {

// In powers of ten, as links are rated.
std::string ByteRateText(double rate) {
  constexpr const char* kUnits[] = {"B/s", "kB/s", "MB/s", "GB/s", "TB/s"};
  size_t unit = 0;
  for (; rate >= 999.5 && unit + 1 < std::size(kUnits); ++unit) rate /= 1000;
  return absl::StrFormat("%.3g %s", rate, kUnits[unit]);
}

}  // namespace

std::string Column::Key() const {
  if (unit == Unit::kByteRate) return name + "_bytes_per_s";
  return unit == Unit::kTime || unit == Unit::kTimeChange || unit == Unit::kTimeParts ? name + "_ns"
                                                                                      : name;
}

std::string Column::Heading() const { return absl::StrReplaceAll(name, {{"_", " "}}); }

TableRow& Table::AddRow(std::string identity, std::initializer_list<Value> values) {
  TableRow& row = rows.emplace_back();
  row.identity = std::move(identity);
  row.cells.reserve(values.size());
  for (const Value& value : values) {
    row.cells.push_back(value.is_text ? AddText(value.text) : value.number);
  }
  return row;
}

double Table::AddText(absl::string_view text) {
  texts.emplace_back(text);
  return static_cast<double>(texts.size() - 1);
}

double Table::AddParts(std::vector<Part> list) {
  if (list.empty()) return kBlank;
  parts.push_back(std::move(list));
  return static_cast<double>(parts.size() - 1);
}

const std::vector<Part>& Table::PartsOf(double cell) const {
  static const auto& none = *new std::vector<Part>;
  return std::isnan(cell) ? none : parts[static_cast<size_t>(cell)];
}

int Table::Find(absl::string_view name) const {
  const auto found = std::find_if(columns.begin(), columns.end(), [&](const Column& column) {
    return column.name == name || column.Key() == name;
  });
  return found == columns.end() ? -1 : static_cast<int>(found - columns.begin());
}

const std::string& Table::NameOf(const TableRow& row) const {
  for (size_t i = 0; i < columns.size(); ++i) {
    if (IsName(columns[i].unit)) return TextOf(row.cells[i]);
  }
  return row.identity;
}

std::vector<int> Table::Depths() const {
  std::vector<int> depths;
  depths.reserve(rows.size());
  for (const TableRow& row : rows) {
    depths.push_back(row.parent == kNoParent ? 0 : depths[row.parent] + 1);
  }
  return depths;
}

std::string FormatNumber(double value, Unit unit) {
  if (!std::isfinite(value)) return "-";
  switch (unit) {
    case Unit::kCount:
      return FormatCount(static_cast<uint64_t>(value));
    case Unit::kTime:
      return TimeText(value);
    case Unit::kTimeChange:
      return value == 0 ? "0" : (value > 0 ? "+" : "") + FormatNanoseconds(value);
    case Unit::kShare:
      return absl::StrFormat("%.1f%%", 100 * value);
    case Unit::kShareChange:
      return absl::StrFormat("%+.1f%%", 100 * value);
    case Unit::kBytes:
      return FormatBytes(static_cast<uint64_t>(value));
    case Unit::kByteRate:
      return ByteRateText(value);
    default:
      return absl::StrFormat("%.0f", value);
  }
}

}  // namespace planetrace::report
