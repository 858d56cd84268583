#include "client/report/change_findings.h"

#include "absl/strings/str_cat.h"
#include "client/diagnose/number_text.h"

namespace planetrace::report {
namespace {

// A smaller change of the step time is not worth a finding.
constexpr double kMinChangeShare = 0.05;

}  // namespace

std::vector<Finding> FindingsOnChange(const Table& step_time, const std::vector<Table>& changes) {
  if (step_time.rows.empty()) return {};
  const double now_ns = step_time.rows[0].cells[step_time.Find("mean")];
  const double before_ns = step_time.rows[0].cells[step_time.Find("baseline_mean")];
  const double change = now_ns / before_ns - 1;
  if (!(std::abs(change) >= kMinChangeShare)) return {};
  Finding finding{
      "step_time_change",
      absl::StrCat("Steps take ", PercentText(std::abs(change)), change > 0 ? " more" : " less",
                   " time than in the baseline"),
      {absl::StrCat("The mean went from ", TimeText(before_ns), " to ", TimeText(now_ns), ".")}};
  for (const Table& table : changes) {
    const int column = table.Find("change_per_step");
    for (const TableRow& row : table.rows) {
      const double moved_ns = row.cells[column];
      if (moved_ns / (now_ns - before_ns) < 2 * kMinChangeShare) continue;
      finding.evidence.push_back(absl::StrCat(
          table.NameOf(row), ": ", FormatNumber(moved_ns, Unit::kTimeChange), " a step."));
    }
  }
  return {finding};
}

}  // namespace planetrace::report
