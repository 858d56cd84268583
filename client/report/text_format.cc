#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "client/diagnose/kernel_names.h"
#include "client/report/code_text.h"
#include "client/report/formats.h"
#include "client/session/fold_lines.h"
#include "proto/base/columns.h"
#include "proto/base/text.h"
#include "proto/base/units.h"

namespace planetrace::report {
namespace {

constexpr size_t kMaxNameBytes = 120;
constexpr size_t kMaxSentenceBytes = 400;
constexpr int kMaxIndent = 40;

void WriteLine(OutputFile& output, absl::string_view line) { output.Write(Printable(line) + "\n"); }

// Names go last, where their length and indent disturb nothing.
std::vector<size_t> ColumnsForTerminal(const Table& table) {
  std::vector<size_t> shown;
  for (size_t i = 0; i < table.columns.size(); ++i) {
    const Column& column = table.columns[i];
    const auto has_value = [&](const TableRow& row) {
      return IsText(column.unit) ? !table.TextOf(row.cells[i]).empty() : std::abs(row.cells[i]) > 0;
    };
    const bool is_unused =
        column.is_optional && std::none_of(table.rows.begin(), table.rows.end(), has_value);
    if (column.use != Column::kDetail && !is_unused) shown.push_back(i);
  }
  std::stable_partition(shown.begin(), shown.end(),
                        [&](size_t i) { return !IsName(table.columns[i].unit); });
  return shown;
}

std::string CellForTerminal(const Table& table, const TableRow& row, size_t column, int depth) {
  const double cell = row.cells[column];
  const Unit unit = table.columns[column].unit;
  const std::string& name = table.columns[column].name;
  if (!IsText(unit)) {
    const bool can_be_sampled =
        name == "self" || name == "change_per_step" || absl::StrContains(name, "total");
    const bool is_marked = row.is_estimate && can_be_sampled && std::isfinite(cell) && cell != 0;
    return (is_marked ? "~" : "") + FormatNumber(cell, unit);
  }
  const std::string& text = table.TextOf(cell);
  if (!IsName(unit)) return Abridge(text, kMaxNameBytes);
  return absl::StrCat(std::string(std::min(depth, kMaxIndent), ' '),
                      depth > kMaxIndent ? absl::StrCat("[", depth, "] ") : "",
                      row.skipped_frames > 0 ? absl::StrCat("(+", row.skipped_frames, ") ") : "",
                      Abridge(unit == Unit::kFrame ? ShortFrameName(text) : text, kMaxNameBytes));
}

// `remarks`, if there are any, go at the ends of the rows.
void WriteTextTable(const Table& table, const std::vector<std::string>& remarks,
                    OutputFile& output) {
  WriteLine(output, "");
  WriteLine(output, table.title);
  if (table.rows.empty()) return WriteLine(output, "  " + table.why_empty);
  const std::vector<size_t> shown = ColumnsForTerminal(table);
  const std::vector<int> depths = table.Depths();
  std::vector<std::vector<std::string>> lines(table.rows.size() + 1);
  std::string alignment;
  for (const size_t i : shown) {
    const Column& column = table.columns[i];
    alignment += IsText(column.unit) ? 'l' : 'r';
    lines[0].push_back(column.Heading());
    for (size_t r = 0; r < table.rows.size(); ++r) {
      lines[r + 1].push_back(CellForTerminal(table, table.rows[r], i, depths[r]));
    }
  }
  for (size_t r = 0; r < remarks.size(); ++r) lines[r + 1].back() += remarks[r];
  for (const std::string& line : AlignColumns(lines, alignment)) WriteLine(output, "  " + line);
  if (table.omitted == 0) return;
  WriteLine(output, absl::StrCat("  (", Plural(table.omitted, "more row"), ": --top 0 shows all)"));
}

void WriteList(const char* title, const std::vector<std::string>& lines, OutputFile& output) {
  if (lines.empty()) return;
  WriteLine(output, "");
  WriteLine(output, title);
  for (const std::string& line : FoldLines(lines)) WriteLine(output, "  " + line);
}

std::vector<std::string> LinesOfFindings(const Report& report) {
  std::vector<std::string> lines;
  int number = 0;
  for (const Finding& finding : report.findings) {
    lines.push_back(absl::StrCat(++number, ". ", Abridge(finding.summary, kMaxSentenceBytes)));
    std::vector<std::string> details = finding.evidence;
    if (finding.speedup) details.push_back(report.GainOf(finding));
    if (!finding.advice.empty()) details.push_back("Advice: " + finding.advice);
    for (const std::string& line : details)
      lines.push_back("   " + Abridge(line, kMaxSentenceBytes));
  }
  const Verdict& verdict = report.verdict;
  if (lines.empty()) {
    if (verdict.without_findings.empty()) return lines;
    lines.push_back(verdict.without_findings);
    if (!verdict.checked.empty()) lines.emplace_back("Checked:");
    for (const std::string& line : verdict.checked) lines.push_back("  " + line);
  }
  if (!verdict.not_checked.empty()) lines.emplace_back("Not checked:");
  for (const std::string& line : verdict.not_checked) lines.push_back("  " + line);
  return lines;
}

// The kernels' names are shortened together, so that each keeps what tells it from the others.
Table WithShortKernelNames(Table table) {
  const int side = table.Find("on");  // Operators run on the host too.
  std::vector<size_t> places;
  std::vector<std::string> names;
  for (const TableRow& row : table.rows) {
    if (side >= 0 && table.TextOf(row.cells[side]) == "host") continue;
    places.push_back(static_cast<size_t>(row.cells[table.Find("name")]));
    names.push_back(table.texts[places.back()]);
  }
  names = ShortKernelNames(names);
  for (size_t i = 0; i < places.size(); ++i) table.texts[places[i]] = std::move(names[i]);
  return table;
}

void WriteAnyTable(const Table& table, OutputFile& output) {
  if (table.key == "code") {
    const CodeText code = CodeTextOf(table);
    WriteTextTable(code.table, code.remarks, output);
    for (const std::string& line : code.legend) WriteLine(output, "  " + line);
  } else if (table.key == "kernels" || table.key == "ops") {
    WriteTextTable(WithShortKernelNames(table), {}, output);
  } else {
    WriteTextTable(table, {}, output);
  }
}

// The summary opens with where the time goes, and has the other tables after the findings.
void WriteSummary(const Report& report, OutputFile& output) {
  constexpr absl::string_view kOpening[] = {"step_parts", "step_time", "gpu_time", "kernels",
                                            "host_while_idle"};
  const auto write = [&](const Table& table) {
    // These say why they are empty. The rest would only repeat it, or have nothing to say.
    const bool is_always_shown =
        table.key == "step_time" || table.key == "gpu_time" || table.key == "hosts";
    if (is_always_shown || !table.rows.empty()) WriteAnyTable(table, output);
  };
  WriteList("Missing", report.missing, output);
  for (const absl::string_view key : kOpening) {
    const auto table = std::ranges::find(report.tables, key, &Table::key);
    if (table != report.tables.end()) write(*table);
  }
  WriteList("Findings", LinesOfFindings(report), output);
  for (const Table& table : report.tables) {
    if (std::ranges::count(kOpening, table.key) == 0) write(table);
  }
}

// A spreadsheet runs a cell that starts like a formula, quoted or not, unless an apostrophe leads.
std::string CsvText(const std::string& text) {
  const size_t first = text.find_first_not_of(' ');
  const bool is_formula = first != std::string::npos &&
                          absl::string_view("=+-@").find(text[first]) != std::string::npos;
  std::string cell = absl::StrCat(is_formula ? "'" : "", Printable(text));
  if (cell.find_first_of(",;\"") == std::string::npos) return cell;
  return absl::StrCat("\"", absl::StrReplaceAll(cell, {{"\"", "\"\""}}), "\"");
}

std::string CsvNumber(double value, Unit unit) {
  if (!std::isfinite(value)) return "";
  if (value == std::round(value)) return absl::StrFormat("%.0f", value);
  return absl::StrFormat("%.*f", unit == Unit::kShare ? 6 : 3, value);
}

std::string CsvCell(const Table& table, double cell, Unit unit) {
  if (IsText(unit)) return CsvText(table.TextOf(cell));
  if (unit != Unit::kTimeParts) return CsvNumber(cell, unit);
  return CsvText(absl::StrJoin(table.PartsOf(cell), "|", [](std::string* out, const Part& part) {
    absl::StrAppend(out, part.name, "=", CsvNumber(part.ns, Unit::kTime));
  }));
}

}  // namespace

std::string Abridge(const std::string& text, size_t max_bytes) {
  if (text.size() <= max_bytes) return text;
  const auto boundary = [&](size_t at) {
    while (at > 0 && (text[at] & 0xc0) == 0x80) --at;
    return at;
  };
  return absl::StrCat(text.substr(0, boundary(max_bytes * 3 / 4)), "...",
                      text.substr(boundary(text.size() - max_bytes / 4)));
}

void WriteText(const Report& report, OutputFile& output) {
  WriteLine(output, absl::StrCat(report.name, ": ", report.Headline()));
  if (!report.baseline.empty()) WriteLine(output, "Baseline: " + report.baseline);
  if (report.view == "summary") {
    WriteSummary(report, output);
  } else {
    for (const Table& table : report.tables) WriteAnyTable(table, output);
    WriteList("Findings", LinesOfFindings(report), output);
  }
  WriteList("Notes", report.notes, output);
  if (!report.gate) return;
  // Unlike a list, these are not folded: each has figures of its own.
  output.Write("\nGate\n");
  for (const std::string& line : report.gate->Lines()) WriteLine(output, "  " + line);
}

void WriteCsv(const Report& report, OutputFile& output) {
  const Table& table = report.tables[0];
  std::vector<std::string> cells;
  const auto write_row = [&] { output.Write(absl::StrJoin(std::exchange(cells, {}), ",") + "\n"); };
  if (table.is_tree) cells = {"id", "parent", "depth"};
  for (const Column& column : table.columns) cells.push_back(column.Key());
  write_row();
  const std::vector<int> depths = table.Depths();
  for (size_t r = 0; r < table.rows.size(); ++r) {
    const TableRow& row = table.rows[r];
    if (table.is_tree) {
      cells = {absl::StrCat(r), row.parent == kNoParent ? "" : absl::StrCat(row.parent),
               absl::StrCat(depths[r])};
    }
    for (size_t i = 0; i < row.cells.size(); ++i) {
      cells.push_back(CsvCell(table, row.cells[i], table.columns[i].unit));
    }
    write_row();
  }
}

}  // namespace planetrace::report
