// zstd with its checksum, within the limit on one chunk.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace planetrace {

absl::StatusOr<std::string> Compress(absl::string_view plain);
absl::StatusOr<std::string> Decompress(absl::string_view packed);

absl::Status ChunkTooLarge();
absl::Status MalformedChunk(absl::string_view why);

}  // namespace planetrace
