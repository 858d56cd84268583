#pragma once

#include <filesystem>

#include "client/session/session.h"

namespace planetrace {

// Perfetto's native trace: a group for each host, process and device, and a track for each line.
// Returns its size before compression.
absl::StatusOr<uint64_t> ExportPerfetto(Session& session, const std::filesystem::path& path);

}  // namespace planetrace
