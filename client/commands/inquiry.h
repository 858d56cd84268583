// Gathers the evidence for `why`, and judges it.
//
//   1. It asks the hosts what runs there, and whether they keep a history.
//   2. If any does, it reads the past and judges that. This is often all.
//   3. Otherwise it records from now on, together with the past, and judges that in its place.
//      If that fails, the answer from the past stands.
//
// So the answer always rests on one session, on which `report` finds the same.
#pragma once

#include <filesystem>
#include <optional>

#include "client/commands/cluster_flags.h"
#include "client/commands/evidence.h"
#include "client/report/report.h"

namespace planetrace {

struct InquiryRequest {
  std::filesystem::path folder;  // For the session. It must hold nothing yet.
  bool is_kept = false;          // Whether that outlives the command.
  // With either of these, the window is exactly that, as for `capture`.
  std::optional<absl::Duration> last;
  std::optional<absl::Duration> duration;
  DetailFlag detail;
  report::Format format = report::Format::kText;
};

// Says on standard error what it is doing. It fails if there is nothing to look at.
absl::StatusOr<report::Report> Inquire(const ClusterFlags& flags, const Cluster& cluster,
                                       const InquiryRequest& request);

}  // namespace planetrace
