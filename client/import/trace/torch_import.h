// Imports trace JSON: that of PyTorch's profilers, of JAX, and of any other writer of the format.
#pragma once

#include <vector>

#include "client/import/imported_host.h"
#include "client/import/input_file.h"
#include "client/import/trace/trace_layout.h"

namespace planetrace {

// The processes in one file. Fails with NotFound, and only then, if it is JSON of some other kind.
absl::StatusOr<std::vector<TraceWindow>> StageTraceFile(InputFile& input);

// Finds the windows that are of one process, as when PyTorch's schedule repeats and writes a file
// each time. Each list is in the order of time.
std::vector<std::vector<TraceWindow>> GroupWindowsByProcess(std::vector<TraceWindow> windows);

// One host with that one process.
absl::StatusOr<ImportedHost> ConvertWindows(const std::vector<TraceWindow>& windows);

}  // namespace planetrace
