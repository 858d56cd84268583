#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "client/session/session.h"

namespace planetrace {

// One file of Chrome's trace JSON for all hosts. Returns its size before compression.
absl::StatusOr<uint64_t> ExportChrome(Session& session, const std::filesystem::path& path);

struct RankFile {
  std::filesystem::path path;
  std::string note;    // Whose it is, where its name does not tell.
  uint64_t bytes = 0;  // Before compression.
};

// A file for each rank, as PyTorch's profiler writes them. `path` is a folder for rank-N.json, or
// else NAME.json or NAME.json.gz, which gives NAME-rank-N with that ending. Several jobs get the
// subfolders job-1, job-2 and so on, and processes that belong to no rank get the subfolder other.
absl::StatusOr<std::vector<RankFile>> ExportChromePerRank(Session& session,
                                                          const std::filesystem::path& path);

}  // namespace planetrace
