#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <mutex>
#include <optional>
#include <set>

#include "client/transport/host_link.h"
#include "proto/base/file.h"

namespace planetrace {

struct HostProgress {
  std::string name;
  uint64_t processes = 0;
  uint64_t events = 0;
  uint64_t dropped = 0;
  uint64_t bytes = 0;
  uint64_t bytes_waiting = 0;
  bool is_done = false;
  std::string trouble;
};

// Copies one host's spool into its file in a session, from where the file ends, and keeps the
// host's entry in the manifest. One thread calls Run; any may call the rest.
class Download {
 public:
  struct Patience {
    absl::Duration timeout;                // For a host that has fallen silent.
    std::function<bool()> is_window_open;  // While it is, nothing is lost by trying on.
    std::function<bool()> is_abandoned;
  };

  // `host` names the capture and the file.
  Download(HostLink& link, const std::filesystem::path& folder, v1::Host host,
           bool can_resume = true);

  // For a file that an earlier client left. Run then starts at its first damage, if the daemon
  // still has those bytes, and otherwise as early as it can.
  void PlanRepair();

  // Returns once all has arrived, or trying on is of no use.
  void Run(const Patience& patience);

  // Lets the daemon free what is safely on this disk, if that is worth a call.
  void Acknowledge(absl::Duration timeout);
  // Lets it free the whole capture, if all of it is here. For after the manifest is saved.
  void ReleaseIfComplete(absl::Duration timeout);

  // The entry as it would be if nothing more came.
  v1::Host Outcome() const;
  v1::CaptureReport LastReport() const;
  HostProgress Progress() const;
  bool is_over() const { return is_over_; }
  // Why it is making no headway, or has given up.
  absl::Status trouble() const;

 private:
  absl::Status Transfer(const Patience& patience);
  absl::Status FinishFile();
  absl::Status Receive(const v1::ReadResponse& response);
  bool IsRestLost() const;
  void MarkIncomplete(v1::Host& host) const;
  void CountArrivedEvents();

  HostLink& link_;
  const std::filesystem::path folder_;
  const v1::Host known_;
  const bool can_resume_;
  File file_;
  std::atomic<uint64_t> bytes_ = 0;
  uint64_t acknowledged_ = 0;
  std::set<uint64_t> later_starts_;  // To try if the daemon has freed the bytes at `bytes_`.
  std::atomic<bool> is_over_ = false;

  mutable std::mutex mutex_;
  v1::CaptureReport report_;
  absl::Status trouble_;
  bool is_complete_ = false;
};

// Two clients that appended to one session would damage it. The lock lasts as long as the result.
absl::StatusOr<UniqueFd> LockSession(const std::filesystem::path& folder);

}  // namespace planetrace
