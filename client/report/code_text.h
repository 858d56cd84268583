#pragma once

#include <string>
#include <vector>

#include "client/report/table.h"

namespace planetrace::report {

// The code view as a terminal shows it: states as shares, and what has no column after the name.
struct CodeText {
  Table table;
  std::vector<std::string> remarks;  // By row, like "  [line 12; blocked in futex]".
  std::vector<std::string> legend;
};

CodeText CodeTextOf(Table code);

}  // namespace planetrace::report
