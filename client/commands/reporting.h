// What `report` and `why` have in common.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/export/output_file.h"
#include "client/report/report.h"

namespace planetrace {

// The items of flags that take lists like "a,b", and may be repeated.
std::vector<std::string> ItemsOfLists(const std::vector<std::string>& lists);

// The first and last of each range in lists like "0,8-15".
absl::StatusOr<std::vector<std::pair<int, int>>> ParseRanges(const std::vector<std::string>& lists,
                                                             absl::string_view flag);

// Text, for a name that is no format's.
report::Format FormatNamed(absl::string_view name);

// CSV has no room for notes, so they go to standard error.
void WriteAs(report::Format format, report::Report result, OutputFile& output);

}  // namespace planetrace
