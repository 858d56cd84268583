#pragma once

#include "client/session/imported_host.h"
#include "client/session/input_file.h"

namespace planetrace {

// One host with one process, from the trace JSON of PyTorch's profiler.
absl::StatusOr<ImportedHost> ImportTorchTrace(InputFile& input);

}  // namespace planetrace
