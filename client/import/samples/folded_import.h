// Folded stacks, as `py-spy record --format raw` and the flame graph scripts write them. A line has
// a stack from the outermost frame in, and how many samples found it:
//
//   thread (42): MainThread;<module> (train.py:30);step (train.py:12) 57
#pragma once

#include <vector>

#include "client/import/imported_host.h"
#include "client/import/input_file.h"

namespace planetrace {

// Whether text that starts so is folded stacks, and not just lines that end in numbers.
bool StartsAsFoldedStacks(absl::string_view head);
// The same, with py-spy's frames. Other tools' numbers may be no samples.
bool StartsAsPySpyStacks(absl::string_view head);

absl::StatusOr<std::vector<ImportedHost>> ConvertFoldedStacks(InputFile& input);

}  // namespace planetrace
