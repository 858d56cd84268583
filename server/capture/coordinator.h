#pragma once

#include <sys/types.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/agents/agent.h"
#include "server/capture/capture.h"
#include "server/history/history_options.h"
#include "server/outside/credentials.h"
#include "server/recording/machine_clock.h"
#include "server/recording/scheduler.h"

namespace planetrace {

struct Caller {
  bool MaySee(uid_t uid) const { return only_uid.value_or(uid) == uid; }
  // Looking up the reader's groups may take long, so it is done only where processes will be read.
  Caller WithGroups() const {
    Caller caller = *this;
    if (reader) caller.reader = WithLoginGroups(*reader);
    return caller;
  }

  std::optional<uid_t> only_uid;  // Set when the caller may see one user's processes alone.
  std::string description;        // What the transport knows of the caller, for the log.
  // The rights with which it may have any process read from outside. Without them it reaches only
  // jobs that have an agent, and their children.
  std::optional<Credentials> reader;
  std::string why_no_reader;
};

struct CoordinatorOptions {
  std::string host_name;
  std::string pod;                    // "NAMESPACE/NAME", if it is known.
  std::filesystem::path runtime_dir;  // Exists, and no other daemon uses it.
  std::filesystem::path spool_dir;
  uint64_t max_spool_bytes = uint64_t{8} << 30;
  absl::Duration spool_expiry = absl::Hours(1);
  uint64_t buffer_budget_bytes = 256 << 20;  // Shared memory for all processes together.
  std::filesystem::path host_root = "/";     // Holds the `proc`, `sys` and `dev` that are sampled.
  HistoryOptions history;
  bool is_sidecar = false;
  const MachineClock* clock = nullptr;
  Scheduler* scheduler = nullptr;
};

struct Totals {
  uint64_t agents = 0;
  uint64_t captures_running = 0;
  uint64_t captures = 0;
  uint64_t events = 0;
  uint64_t dropped = 0;
  uint64_t spool_bytes = 0;
  uint64_t history_bytes = 0;
};

// All that the daemon does, apart from any transport: it keeps a recording for each connected
// process, and runs the captures that subscribe to them. Any thread may call any method.
class Coordinator {
 public:
  // How many may run at once for each user. Those who see all processes count as one user, so a
  // process is in at most twice as many, for which its agent has accounts.
  static constexpr int kMaxCapturesPerUser = abi::kMaxAccounts / 2;

  // Takes over the captures that are stored in the spool.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Create(const CoordinatorOptions& options);
  virtual ~Coordinator() = default;

  virtual void OnAgentEvent(const std::shared_ptr<Agent>& agent, Agent::Event event) = 0;

  virtual absl::StatusOr<v1::ListProcessesResponse> ListProcesses(
      const Caller& caller, const v1::ListProcessesRequest& request) = 0;
  // Leaves `peer` unset. Both calls leave `protocol_version` to the transport. It stops waiting for
  // the agents once `is_cancelled`, so that the caller can release them before they attach CUPTI.
  virtual absl::StatusOr<v1::PrepareResponse> Prepare(const Caller& caller,
                                                      const v1::PrepareRequest& request,
                                                      absl::FunctionRef<bool()> is_cancelled) = 0;
  // Renews the capture's lease. NOT_FOUND also for another user's capture.
  virtual absl::StatusOr<std::shared_ptr<Capture>> Find(const Caller& caller,
                                                        const std::string& capture_id) = 0;
  virtual absl::Status Release(const Caller& caller, const v1::ReleaseRequest& request) = 0;

  // Any capture that `matches`, or null. It renews no lease.
  virtual std::shared_ptr<Capture> FindAny(absl::FunctionRef<bool(const Capture&)> matches) = 0;
  virtual Totals totals() = 0;

  // Ends the running captures, waits for their last events, and refuses new ones. Reading goes on.
  virtual void Shutdown() = 0;
};

}  // namespace planetrace
