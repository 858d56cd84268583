#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "client/session/session.h"

namespace planetrace::tables {

// Like Session::Open, but the hosts that are not named have no frames. Whoever converts one host of
// a thousand should not have to touch the others' files, or to have them at all.
absl::StatusOr<Session> OpenChosenHosts(const std::filesystem::path& folder,
                                        const std::vector<std::string>& names);

}  // namespace planetrace::tables
