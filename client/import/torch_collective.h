#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "proto/xplane/chunk.h"

namespace planetrace {

// The argument that marks an operator or a kernel as a collective.
inline constexpr absl::string_view kCollectiveNameArgument = "Collective name";

// Appends the stats that match a collective across ranks. `find` gives one of the arguments that
// PyTorch puts on "record_param_comms", and that Kineto copies, in part, to the kernel.
void AddCollectiveStats(absl::FunctionRef<std::optional<StatValue>(absl::string_view)> find,
                        std::vector<NamedStat>& stats);

}  // namespace planetrace
