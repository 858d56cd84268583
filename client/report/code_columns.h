// The columns that the code view has beyond those of any tree.
#pragma once

#include <vector>

#include "client/report/sample_figures.h"
#include "client/report/table.h"

namespace planetrace::report {

// The values of the column `origin`, which says whose code a frame is. It is empty for a row that
// is no frame.
inline constexpr char kJobOrigin[] = "job";
inline constexpr char kPackageOrigin[] = "package";
inline constexpr char kStandardOrigin[] = "standard library";
inline constexpr char kBuiltInOrigin[] = "built-in";
inline constexpr char kNativeOrigin[] = "native";

// In the order of ThreadActivity.
inline constexpr const char* kActivityColumns[] = {"running", "waiting_for_core", "waiting_for_gil",
                                                   "blocked"};

std::vector<Column> CodeColumns();

// Adds their cells to the table's last row. `is_timed` says that the node, or one below it, has
// timed calls.
void AddCodeCells(const Profile& profile, NodeId id, const SampleFigures& figures, bool is_timed,
                  Table& table);

}  // namespace planetrace::report
