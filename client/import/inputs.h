#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/session/session.h"

namespace planetrace {

// Opens what the user named as one session: sessions, XSpaces, XProf logdirs, and PyTorch's traces
// and flight-recorder dumps. An input that cannot be read becomes a warning, unless none can.
absl::StatusOr<Session> OpenInputs(const std::vector<std::string>& paths);

}  // namespace planetrace
