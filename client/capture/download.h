#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <optional>
#include <set>

#include "absl/synchronization/mutex.h"
#include "client/capture/time_source.h"
#include "client/transport/host_link.h"
#include "proto/base/file.h"

namespace planetrace {

struct HostProgress {
  std::string name;
  uint64_t processes = 0;
  uint64_t events = 0;
  uint64_t dropped = 0;
  uint64_t bytes = 0;
  uint64_t bytes_waiting = 0;  // Spooled on the host and not yet here.
  bool is_done = false;
  std::string error;  // Why the host has failed or is stalled. Empty if it is neither.
};

// Copies one host's spool into its file in a session, from where the file ends, and keeps the
// host's entry in the manifest. One thread calls Run; any may call the rest.
class Download {
 public:
  struct RetryPolicy {
    absl::Duration timeout;                // How long a silent host is waited for.
    std::function<bool()> is_window_open;  // While it is, the download never gives up.
    std::function<bool()> is_abandoned;
  };

  // `host.stream()` names the capture and the file. `can_resume` says whether `fetch` could finish
  // this download later.
  Download(HostLink& link, TimeSource& time, const std::filesystem::path& folder, v1::Host host,
           bool can_resume = true);

  // For a file that an earlier client left. Run then starts where the file is first damaged. If the
  // daemon has freed those bytes, it starts at the earliest offset that the daemon still has.
  void PlanRepair();

  // Returns once everything has arrived, or another try would be of no use.
  void Run(const RetryPolicy& policy);

  // Lets the daemon free what is safely on this disk, if that is worth a call.
  void Acknowledge(absl::Duration timeout);
  // Lets it free the whole capture, if all of it is here. Call this once the manifest is saved.
  void ReleaseIfComplete(absl::Duration timeout);

  // The host's entry in the manifest, as it would be if nothing more arrived.
  v1::Host Outcome() const;
  v1::CaptureReport LastReport() const;
  HostProgress Progress() const;
  bool is_over() const { return is_over_; }
  // Why it is stalled or has given up. UNAVAILABLE means that the host cannot be reached.
  absl::Status error() const;
  // Whether it gave up because the file here could not be written.
  bool has_disk_error() const { return absl::IsAborted(error()); }

 private:
  absl::Status Transfer(const RetryPolicy& policy);
  absl::Status FinishFile();
  absl::Status Receive(const v1::ReadResponse& response);
  bool IsRestLost() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void MarkIncomplete(v1::Host& host) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CountArrivedEvents();

  HostLink& link_;
  TimeSource& time_;
  const std::filesystem::path folder_;
  const v1::Host known_;  // The entry as it was before this download.
  const bool can_resume_;
  File file_;
  std::atomic<uint64_t> bytes_ = 0;  // The offset of the next byte to arrive.
  uint64_t acknowledged_ = 0;
  // Later offsets to try if the daemon has already freed the bytes at `bytes_`.
  std::set<uint64_t> fallback_offsets_;
  std::atomic<bool> is_over_ = false;

  mutable absl::Mutex mutex_;
  v1::CaptureReport report_ ABSL_GUARDED_BY(mutex_);
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
  bool is_complete_ ABSL_GUARDED_BY(mutex_) = false;
};

// Two clients that appended to one session would damage it. The lock lasts as long as the result.
absl::StatusOr<UniqueFd> LockSession(const std::filesystem::path& folder);

}  // namespace planetrace
