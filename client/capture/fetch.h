#pragma once

#include <filesystem>
#include <map>

#include "absl/status/statusor.h"
#include "client/capture/capture_observer.h"
#include "client/transport/dialer.h"

namespace planetrace {

// Completes the unfinished downloads of the session in `folder`, and returns its new manifest.
// Hosts are reached as they were for the capture, unless `options` names a relay.
absl::StatusOr<v1::Manifest> FetchSession(const std::filesystem::path& folder,
                                          const DialOptions& options, absl::Duration timeout,
                                          CaptureObserver& observer);

// The ids of some processes, by the index of their host in the manifest.
using ProcessesByHost = std::map<int, std::vector<uint32_t>>;

// For a session of summaries that CaptureCluster has made with `hosts`. It adds the events of those
// processes to their hosts' streams, by extending SummaryOptions::detail and reading on. A host
// that fails to send them keeps its status and its summary. Returns a line for each such failure.
absl::StatusOr<std::vector<std::string>> FetchDetail(const std::filesystem::path& folder,
                                                     const ProcessesByHost& wanted,
                                                     const std::vector<LinkedHost>& hosts,
                                                     absl::Duration timeout,
                                                     v1::Manifest& manifest);

// Lets the daemons forget the captures that CaptureCluster has left with them. `kept_folder` is
// where the session outlives the command, and empty if it does not. Of a session that does, a
// stream is released only once it is whole and on the disk, and the others are left to `fetch`.
void ReleaseCaptures(const v1::Manifest& manifest, const std::vector<LinkedHost>& hosts,
                     absl::Duration timeout, const std::filesystem::path& kept_folder,
                     EventLoop& loop = EventLoop::Real());

}  // namespace planetrace
