#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "proto/profiler.pb.h"

namespace planetrace {

// Prepare's deadline is this much later than the daemon's own, so that a daemon whose tracers use
// up all their time can still answer.
inline constexpr absl::Duration kPrepareAllowance = absl::Seconds(2);

// What the user asked for.
struct ClusterPlan {
  v1::CaptureOptions options;
  v1::ProcessFilter filter;
  std::optional<absl::Duration> duration;  // None: until it is told to stop.
  // The window opens this long ago. With no `duration`, it then closes at once.
  std::optional<absl::Duration> last;
  // If not 0, the session holds that many whole steps of each job. `duration` limits the wait.
  uint32_t steps = 0;
  // If set, the window stays open for this long, and from then on only until `steps` have been
  // seen, or the jobs stand still. Nothing is cut away, and too few steps are no shortfall.
  std::optional<absl::Duration> least_duration;
  // With `last` and a `duration`: a host that keeps no history gives the part from now on.
  bool is_history_optional = false;
  // Hosts that have just failed to answer are not waited for again. It maps address to reason.
  std::map<std::string, std::string> lost_hosts;
  // Hosts that have just answered no ping, likewise. They are asked, and may join late.
  std::map<std::string, std::string> silent_hosts;
  // A host that joins after the window can still give its past, or its stacks. If this is false,
  // one that is silent when the others are done is given up, as someone is waiting for an answer.
  bool awaits_silent_hosts = true;
  int64_t not_before_ns = 0;  // The earliest start, by ClientNowNs.
  absl::Duration prepare_timeout = absl::Seconds(10);
  absl::Duration timeout = absl::Seconds(10);  // How long a silent host is waited for.
  absl::Duration lease = absl::Seconds(30);    // How long a daemon waits for a silent client.
  std::string via;                             // The relay, which the manifest records for `fetch`.
  // Whether the daemons outlive this process, so that `fetch` can finish a download. A private
  // daemon does not, and a look at stacks leaves no session to finish.
  bool outlives_client = true;
  // Where the session ends up, which the advice to run `fetch` names. By default that is where it
  // is written. If empty, it does not outlive the command, and there is no such advice.
  std::optional<std::filesystem::path> kept_folder;
  // If not 0, daemons send summaries with this SummaryOptions::max_kept in place of events. They
  // then keep their captures for FetchDetail, until ReleaseCaptures.
  uint32_t summary_kept = 0;

  bool IsKept() const { return !options.only_samples() && (!kept_folder || !kept_folder->empty()); }
  // The session is read at once by this process, and is of no use to `fetch` before it is finished.
  // So no time goes into keeping it safe from a crash or a full disk.
  bool IsScratch() const { return options.only_samples() || summary_kept != 0; }
};

v1::PrepareRequest PrepareRequestFor(const ClusterPlan& plan);

// Warns of the ranks or pids that were asked for and that no host has. It does so only if they are
// the only filter, since otherwise another filter may have excluded them.
void WarnOfMissingProcesses(const v1::ProcessFilter& filter, v1::Manifest& manifest);

}  // namespace planetrace
