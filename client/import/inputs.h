#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/session/session.h"

namespace planetrace {

// Opens what the user named as one session: sessions, and the files and folders of other tools that
// docs/formats.md lists. An input that cannot be read becomes a warning, unless none can.
absl::StatusOr<Session> OpenInputs(const std::vector<std::string>& paths);

}  // namespace planetrace
