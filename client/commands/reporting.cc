#include "client/commands/reporting.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/commands/terminal.h"
#include "client/report/formats.h"
#include "re2/re2.h"

namespace planetrace {

std::vector<std::string> ItemsOfLists(const std::vector<std::string>& lists) {
  std::vector<std::string> items;
  for (const std::string& list : lists) {
    for (const absl::string_view item : absl::StrSplit(list, ',')) {
      items.emplace_back(absl::StripAsciiWhitespace(item));
    }
  }
  return items;
}

absl::StatusOr<std::vector<std::pair<int, int>>> ParseRanges(const std::vector<std::string>& lists,
                                                             absl::string_view flag) {
  std::vector<std::pair<int, int>> ranges;
  for (const std::string& item : ItemsOfLists(lists)) {
    int first = 0;
    int last = 0;
    if (RE2::FullMatch(item, R"((\d+))", &first)) {
      last = first;
    } else if (!RE2::FullMatch(item, R"((\d+)-(\d+))", &first, &last) || last < first) {
      return absl::InvalidArgumentError(absl::StrCat(
          flag, ": '", item, "' is not a number or a range: write it like 3 or 0,8-15"));
    }
    ranges.emplace_back(first, last);
  }
  return ranges;
}

report::Format FormatNamed(absl::string_view name) {
  if (name == "json") return report::Format::kJson;
  if (name == "csv") return report::Format::kCsv;
  return name == "html" || name == "htm" ? report::Format::kHtml : report::Format::kText;
}

void WriteAs(report::Format format, report::Report result, OutputFile& output) {
  if (format == report::Format::kText) {
    report::WriteText(result, output);
  } else if (format == report::Format::kJson) {
    report::WriteJson(result, output);
  } else if (format == report::Format::kCsv) {
    report::WriteCsv(result, output);
    if (result.tables[0].rows.empty()) PrintDiagnostic(result.tables[0].why_empty);
    PrintFolded(result.notes);
  } else {
    report::WriteHtml(std::move(result), output);
  }
}

}  // namespace planetrace
