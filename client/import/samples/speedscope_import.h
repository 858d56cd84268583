#pragma once

#include <vector>

#include "client/import/imported_host.h"
#include "client/import/input_file.h"

namespace planetrace {

// Imports what `py-spy record --format speedscope` writes, or any other sampled profile in that
// format.
absl::StatusOr<std::vector<ImportedHost>> ConvertSpeedscope(InputFile& input);

}  // namespace planetrace
