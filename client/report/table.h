// What views are made of. Filters, the baseline and every format work on this alone.
#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/strings/string_view.h"

namespace planetrace::report {

enum class Unit {
  kText,
  kName,   // Text that a tree indents and a terminal may shorten.
  kFrame,  // A kName that is a Python frame.
  kNumber,
  kCount,
  kTime,  // Nanoseconds.
  kTimeChange,
  kShare,  // 1 is all.
  kShareChange,
  kTimeParts,  // Times by name, such as a function's by line.
  kBytes,
  kByteRate,  // Bytes a second.
};

constexpr bool IsName(Unit unit) { return unit == Unit::kName || unit == Unit::kFrame; }
constexpr bool IsText(Unit unit) { return unit == Unit::kText || IsName(unit); }

struct Column {
  enum Use { kPlain, kCompared, kDetail };  // A terminal has no room for details.

  std::string name;
  Unit unit = Unit::kText;
  Use use = kPlain;
  bool is_optional = false;  // A terminal leaves it out if it has only zeros and blanks.

  std::string Key() const;  // For JSON and CSV: "total_ns".
  std::string Heading() const;
};

inline constexpr double kBlank = NAN;
inline constexpr int kNoParent = -1;

struct Part {
  std::string name;
  double ns = 0;
};

struct TableRow {
  std::vector<double> cells;  // A text is an index into Table::texts, and parts into Table::parts.
  int parent = kNoParent;     // An earlier row.
  uint16_t skipped_frames = 0;  // Those between it and its parent, which a terminal leaves out.
  bool is_estimate = false;     // Some of its time is from samples.
  bool has_shrunk = false;      // Its weight is a change from the baseline, and that is a gain.
  // A row is paired with the baseline's row of the same identity, or failing that, the same alias.
  std::string identity;
  std::string alias;
  double time_ns = 0;  // What --min-time looks at.
  double weight = 0;   // The default order, heaviest first.
};

struct Table {
  // Lets AddRow take numbers and texts of any type, without casts.
  struct Value {
    template <typename Number, typename = std::enable_if_t<std::is_arithmetic_v<Number>>>
    Value(Number value) : number(static_cast<double>(value)) {}
    Value(const std::string& value) : text(value), is_text(true) {}
    Value(const char* value) : text(value), is_text(true) {}

    double number = 0;
    absl::string_view text;
    bool is_text = false;
  };

  std::string key;
  std::string title;
  std::vector<Column> columns;
  bool is_tree = false;
  std::string why_empty;
  std::vector<TableRow> rows;
  std::vector<std::string> texts;
  std::vector<std::vector<Part>> parts;  // Each list has the longest first.
  size_t omitted = 0;                    // Rows that --top left out.

  TableRow& AddRow(std::string identity, std::initializer_list<Value> values);
  double AddText(absl::string_view text);
  const std::string& TextOf(double cell) const { return texts[static_cast<size_t>(cell)]; }
  double AddParts(std::vector<Part> list);  // An empty list gives a blank.
  const std::vector<Part>& PartsOf(double cell) const;
  // -1 if there is none. `name` may also be the column's key.
  int Find(absl::string_view name) const;
  // Of the first column that IsName.
  const std::string& NameOf(const TableRow& row) const;
  std::vector<int> Depths() const;  // Of each row, from 0.
};

// "12.3 ms", "+4.0%", and so on.
std::string FormatNumber(double value, Unit unit);

}  // namespace planetrace::report
