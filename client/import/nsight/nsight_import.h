// Imports what `nsys export --type sqlite` writes. Its events are staged and then joined like those
// of a JSON trace. A table or column that a version of Nsight Systems lacks reads as empty.
#pragma once

#include <vector>

#include "client/import/input_file.h"
#include "client/import/trace/trace_layout.h"

namespace planetrace {

// The processes in one export. Fails with NotFound, and only then, if it is some other database.
absl::StatusOr<std::vector<TraceWindow>> StageNsightExport(InputFile& input);

}  // namespace planetrace
