#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/session/session.h"

namespace planetrace::report {

// Writes the code view as a gzipped pprof profile. A session with no stacks gives its scopes
// instead. Returns notes for the user, on that and on what is left out.
absl::StatusOr<std::vector<std::string>> ExportPprof(Session& session,
                                                     const std::filesystem::path& path,
                                                     bool idle_threads = false);

}  // namespace planetrace::report
