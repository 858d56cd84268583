#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "client/capture/capture_observer.h"
#include "client/transport/dialer.h"

namespace planetrace {

// Completes the unfinished downloads of the session in `folder`, and returns its new manifest.
// Hosts are reached as they were for the capture, unless `options` names a relay.
absl::StatusOr<v1::Manifest> FetchSession(const std::filesystem::path& folder,
                                          const DialOptions& options, absl::Duration timeout,
                                          CaptureObserver& observer);

}  // namespace planetrace
