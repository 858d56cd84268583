// The second pass over a JSON trace, which needs its events in the order of time.
#pragma once

#include "absl/functional/function_ref.h"
#include "client/import/imported_host.h"
#include "client/import/trace/trace_layout.h"

namespace planetrace {

// Copies a window's events to `output`, and gives device events the scopes and the step of their
// launch. `correlation_offset` is added to each correlation id. `advance` is told now and then how
// many more events are done.
absl::Status JoinTorchEvents(const TraceWindow& window, uint64_t correlation_offset,
                             absl::FunctionRef<void(uint64_t)> advance, ImportedHost& output);

}  // namespace planetrace
