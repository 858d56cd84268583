// The text of `why`. The first finding comes in full, and the rest gets the lines that are left.
#include <utf8.h>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/diagnose/number_text.h"
#include "client/report/formats.h"
#include "client/report/views.h"
#include "client/session/fold_lines.h"
#include "proto/base/text.h"

namespace planetrace::report {
namespace {

using Lines = std::vector<std::string>;

constexpr size_t kScreenLines = 24;
constexpr size_t kMaxSentenceLines = 3;
constexpr absl::string_view kLabelIndent = "             ";

size_t ColumnsOf(absl::string_view text) {
  return static_cast<size_t>(utf8::unchecked::distance(text.begin(), text.end()));
}

// The bytes that the first `columns` characters take.
size_t BytesOfColumns(absl::string_view text, size_t columns) {
  const auto* end = text.begin();
  for (; columns > 0 && end != text.end(); --columns) utf8::unchecked::next(end);
  return static_cast<size_t>(end - text.begin());
}

// How many lines each part below the first finding may take, from ample to scant.
struct Room {
  size_t other_findings;
  size_t missing;
  size_t notes;
  size_t step;
  size_t checked;
  size_t not_checked;  // With more than two, the reasons are given too.
};
constexpr Room kRooms[] = {
    {6, 4, 5, 2, 3, 9}, {5, 3, 5, 2, 2, 5}, {4, 2, 3, 1, 2, 2}, {2, 2, 3, 0, 1, 1}};

// "Hangs" of "Hangs: ranks that wait for others."
std::string SubjectsOf(const Lines& checks) {
  Lines subjects;
  for (const std::string& check : checks) {
    std::string subject = check.substr(0, check.find(": "));
    if (subject.ends_with('.')) subject.pop_back();
    if (subject.size() > 1 && absl::ascii_islower(subject[1])) {
      subject[0] = absl::ascii_tolower(subject[0]);
    }
    if (std::ranges::count(subjects, subject) == 0) subjects.push_back(std::move(subject));
  }
  return absl::StrJoin(subjects, "; ");
}

// "85 ms: forward 48%, exposed communication 45%". Empty unless there is just one job with steps.
std::string StepOf(const Report& report) {
  constexpr double kLeastShare = 0.005;
  const auto table = std::ranges::find(report.tables, "step_parts", &Table::key);
  if (table == report.tables.end() || report.step_ns.size() != 1) return "";
  Lines parts;
  for (const TableRow& row : table->rows) {
    const double share = row.cells[table->Find("share")];
    if (share < kLeastShare) continue;
    parts.push_back(table->TextOf(row.cells[table->Find("part")]) + " " + PercentText(share));
  }
  std::string time = TimeText(report.step_ns.begin()->second);
  if (parts.size() < 2) return time;
  return absl::StrCat(time, report.shows_gpu ? kPhasesBesideGpu : "", ": ",
                      absl::StrJoin(parts, ", "));
}

class Brief {
 public:
  Brief(const Report& report, size_t width) : report_(report), width_(width) {}

  Lines Compose() const {
    Lines head;
    Lines evidence;
    Lines cure;
    if (report_.findings.empty()) {
      Wrap("", "", report_.verdict.without_findings, kMaxSentenceLines, head);
    } else {
      const Finding& first = report_.findings[0];
      Wrap("", "", first.summary, kMaxSentenceLines, head);
      for (const std::string& line : first.evidence) {
        Wrap("  - ", "    ", line, kMaxSentenceLines, evidence);
      }
      if (first.speedup || !first.advice.empty()) cure.emplace_back();
      Wrap("", "", report_.GainOf(first), 2, cure);
      Wrap("Advice: ", "        ", first.advice, kMaxSentenceLines, cure);
    }
    Lines rest;
    for (const Room& room : kRooms) {
      rest = Rest(room);
      if (head.size() + evidence.size() + cure.size() + rest.size() <= kScreenLines) break;
    }
    const size_t left = kScreenLines - head.size() - cure.size() - rest.size();
    if (evidence.size() > left) {
      evidence.resize(left);
      evidence.back() = "  ... `planetrace report` and --format json have all the evidence.";
      evidence.back().resize(std::min(evidence.back().size(), width_));
    }
    for (const Lines* part : {&evidence, &cure, &rest})
      head.insert(head.end(), part->begin(), part->end());
    return head;
  }

 private:
  // Breaks at spaces where it can. What does not fit into `max_lines` ends in "...".
  void Wrap(absl::string_view first_prefix, absl::string_view prefix, const std::string& raw,
            size_t max_lines, Lines& lines) const {
    const std::string printable = Printable(ValidUtf8(raw));
    absl::string_view text = printable;
    for (size_t n = 1; n <= max_lines && !text.empty(); ++n) {
      const absl::string_view lead = n == 1 ? first_prefix : prefix;
      const size_t columns = width_ - std::min(ColumnsOf(lead), width_ - 3);
      size_t end = BytesOfColumns(text, columns);
      const bool is_cut = end < text.size() && n == max_lines;
      if (is_cut) end = BytesOfColumns(text, columns - 3);
      if (const size_t space = text.rfind(' ', end);
          end < text.size() && space != absl::string_view::npos && space > end / 2) {
        end = space;
      }
      lines.push_back(absl::StrCat(lead, text.substr(0, end), is_cut ? "..." : ""));
      text = absl::StripLeadingAsciiWhitespace(text.substr(end));
    }
  }

  // Each item begins a line, and those for which there is no room are counted.
  void List(absl::string_view label, const Lines& items, size_t lines_each, size_t max_lines,
            Lines& lines) const {
    const std::string padded = absl::StrCat(label, kLabelIndent.substr(label.size()));
    const size_t end = lines.size() + max_lines;
    for (size_t i = 0; i < items.size() && lines.size() < end; ++i) {
      const size_t left = end - lines.size();
      const bool has_more = i + 1 < items.size();
      if (left == 1 && has_more && i > 0) {
        lines.push_back(absl::StrCat(kLabelIndent, "and ", items.size() - i, " more"));
        return;
      }
      Wrap(i == 0 ? padded : kLabelIndent, kLabelIndent, items[i],
           std::min(lines_each, has_more && left > 1 ? left - 1 : left), lines);
    }
  }

  Lines OtherFindings() const {
    Lines items;
    for (size_t i = 1; i < report_.findings.size(); ++i) {
      const Finding& finding = report_.findings[i];
      // A death that ends a hang begins its evidence with that hang.
      if (std::ranges::count(report_.findings[0].evidence, finding.summary + ".") > 0) continue;
      const std::string gain = finding.speedup ? absl::StrFormat(" (%.2fx)", *finding.speedup) : "";
      // The summary is what gets cut, so that the gain stays.
      Lines summary;
      Wrap(absl::StrCat(kLabelIndent, gain), "", finding.summary, 1, summary);
      if (summary.empty()) continue;
      items.push_back(summary[0].substr(kLabelIndent.size() + gain.size()) + gain);
    }
    return items;
  }

  Lines Rest(const Room& room) const {
    const Verdict& verdict = report_.verdict;
    Lines lines = {""};
    List("Also:", OtherFindings(), 1, room.other_findings, lines);
    List("A step:", {StepOf(report_)}, room.step, room.step, lines);
    List("Checked:", {SubjectsOf(verdict.checked)}, room.checked, room.checked, lines);
    // The reasons matter most when nothing was found, since the fault may then lie behind one.
    Lines reasons;
    List("Not checked:", verdict.not_checked, kMaxSentenceLines, kScreenLines, reasons);
    if (report_.findings.empty() && reasons.size() <= room.not_checked) {
      lines.insert(lines.end(), reasons.begin(), reasons.end());
    } else {
      const size_t most = std::min(room.not_checked, kMaxSentenceLines);
      List("Not checked:", {SubjectsOf(verdict.not_checked)}, most, most, lines);
    }
    // A line each for two notes says more than two lines for one.
    const Lines& notes = report_.notes_on_findings;
    List("Note:", notes, notes.size() > 1 && room.notes < 5 ? 1 : 2, room.notes, lines);
    List("Missing:", FoldLines(report_.missing), kMaxSentenceLines, room.missing, lines);
    List("Looked at:", {report_.Headline()}, kMaxSentenceLines, kMaxSentenceLines, lines);
    return lines;
  }

  const Report& report_;
  const size_t width_;
};

}  // namespace

void WriteBrief(const Report& report, size_t width, OutputFile& output) {
  for (const std::string& line : Brief(report, width).Compose()) output.Write(line + "\n");
}

}  // namespace planetrace::report
