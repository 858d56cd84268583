// Whole XPlanes to and from chunks, for testing that the splitter and the codec lose nothing.
#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "proto/xplane.pb.h"
#include "proto/xplane/chunk.h"

namespace planetrace {

// Cuts a plane into chunks of bounded size, at least one. Nothing is lost, not even unused
// metadata; each line's events come back sorted by start.
absl::Status SplitIntoChunks(const tensorflow::profiler::XPlane& plane,
                             absl::FunctionRef<absl::Status(Chunk)> take);

// Joins chunks of one plane. Imported metadata keeps its ids; the rest is numbered by name.
tensorflow::profiler::XPlane JoinChunks(std::span<const Chunk> chunks);

}  // namespace planetrace
