#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <set>

#include "client/async/event_loop.h"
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
// host's entry in the manifest.
class Download {
 public:
  struct Options {
    absl::Duration timeout;  // How long a silent host is waited for.
    // How long one stream may be silent. Half of the timeout leaves time to try a new connection.
    absl::Duration idle_timeout = timeout / 2;
    bool can_resume = true;  // Whether `fetch` could finish this download later.
    // Where the session ends up. If empty, it is not kept, and need not outlast a crash.
    std::filesystem::path kept_folder;
    bool must_sync_summary = true;
    // While it is, the download never gives up.
    std::function<bool()> is_window_open = [] { return false; };
    std::function<bool()> is_abandoned = [] { return false; };
    // Set when it stalls, goes on or ends, when the capture finishes, and when Acknowledge has
    // work.
    Wakeup* changed = nullptr;
  };

  // `host.stream()` names the capture and the file.
  Download(HostLink& link, const std::filesystem::path& folder, v1::Host host, Options options);

  // For a file that an earlier client left. Run then starts where the file is first damaged. If the
  // daemon has freed those bytes, it starts at the earliest offset that the daemon still has.
  Task<> PlanRepair();

  // Returns once everything has arrived, or another try would be of no use. If the daemon cannot
  // make the summary that the stream names, it reads the events instead.
  Task<> Run();

  // Lets the daemon free what is safely on this disk, if that is worth a call.
  Task<> Acknowledge(absl::Duration timeout);
  // Lets it free the whole capture, if all of it is here. Call this once the manifest is saved.
  Task<> ReleaseIfComplete(absl::Duration timeout);

  // The host's entry in the manifest, as it would be if nothing more arrived.
  v1::Host Outcome() const;
  const v1::CaptureReport& last_report() const { return report_; }
  HostProgress Progress() const;
  bool is_over() const { return is_over_; }
  // Why it is stalled or has given up. UNAVAILABLE means that the host cannot be reached.
  const absl::Status& error() const { return error_; }
  // Whether it gave up because the file here could not be written.
  bool has_disk_error() const { return absl::IsAborted(error()); }

 private:
  Task<absl::Status> Transfer();
  bool FallBackToEvents(const absl::Status& status);
  Task<absl::Status> FinishFile();
  Task<absl::Status> Sync();
  absl::Status Receive(const v1::ReadResponse& response);
  void SetError(absl::Status error);
  void NoteChange() const;
  bool IsWorthAcknowledging() const;
  bool IsRestLost() const;
  void MarkIncomplete(v1::Host& host) const;
  Task<> CountArrivedEvents();

  HostLink& link_;
  v1::Host known_;  // The entry as it was before this download, less a summary that has failed.
  const Options options_;
  File file_;
  uint64_t bytes_ = 0;  // The offset of the next byte to arrive.
  uint64_t acknowledged_ = 0;
  // Later offsets to try if the daemon has already freed the bytes at `bytes_`.
  std::set<uint64_t> fallback_offsets_;
  bool is_over_ = false;
  v1::CaptureReport report_;
  absl::Status error_;
  absl::Status sync_error_;
  std::string summary_error_;  // Why the events are read in place of the summary.
  bool is_complete_ = false;
};

// Two clients that appended to one session would damage it. The lock lasts as long as the result.
absl::StatusOr<UniqueFd> LockSession(const std::filesystem::path& folder);

}  // namespace planetrace
