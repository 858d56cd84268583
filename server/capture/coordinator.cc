#include "server/capture/coordinator.h"

#include <malloc.h>

#include <map>

#include "absl/time/clock.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "server/agents/agent_hub.h"
#include "server/capture/diagnosis.h"
#include "server/capture/live_capture.h"
#include "server/log.h"

namespace planetrace {
namespace {

// Jobs that were there before the daemon need this long to find it.
constexpr absl::Duration kAgentArrival = absl::Milliseconds(abi::kReconnectMs + 150);
constexpr absl::Duration kClosingPatience = absl::Seconds(8);

class HostCoordinator : public Coordinator {
 public:
  explicit HostCoordinator(CoordinatorOptions options) : options_(std::move(options)) {
    spool_budget_->max_bytes = options_.max_spool_bytes;
  }

  ~HostCoordinator() override {
    HostCoordinator::Shutdown();
    ending_.Notify();
    if (janitor_.joinable()) janitor_.join();
    hub_.reset();
  }

  absl::Status Open() {
    RETURN_IF_ERROR(CreateSpoolFolder());
    for (auto& capture : SpooledCapture::LoadAll(options_.spool_dir, spool_budget_)) {
      const absl::MutexLock lock(&mutex_);
      captures_[capture->id()] = capture;
    }
    ASSIGN_OR_RETURN(hub_, AgentHub::Create(options_.runtime_dir,
                                            [this](const auto& agent) { Welcome(agent); }));
    janitor_ = std::thread(&HostCoordinator::ExpireCaptures, this);
    return absl::OkStatus();
  }

  absl::StatusOr<v1::ListProcessesResponse> ListProcesses(
      const Caller& caller, const v1::ListProcessesRequest& request) override {
    ASSIGN_OR_RETURN(const auto filter, ProcessFilter::Create(request.filter(), caller.only_uid));
    AwaitAgents();
    std::vector<std::shared_ptr<Agent>> agents = hub_->List();
    const bool has_none = std::none_of(agents.begin(), agents.end(),
                                       [&](const auto& agent) { return filter.MaySee(*agent); });
    std::erase_if(agents, [&](const auto& agent) { return !filter.Matches(*agent); });
    v1::ListProcessesResponse response;
    response.set_protocol_version(kProtocolVersion);
    response.set_daemon_id(daemon_id_);
    if (request.diagnose()) {
      DiagnoseHost(options_, response);
      DiagnoseAgents(agents, ++last_serial_, response);
    }
    v1::Host& host = *response.mutable_host();
    host.set_name(options_.host_name);
    host.set_version(PLANETRACE_VERSION);
    host.set_status(kComplete);
    for (const auto& agent : agents) *host.add_processes() = agent->Describe(request.arguments());
    if (has_none) AddNote(host, kNoProcessesReason);
    if (const auto running = Running()) AddNote(host, running->Occupancy());
    return response;
  }

  absl::StatusOr<v1::PrepareResponse> Prepare(const Caller& caller,
                                              const v1::PrepareRequest& request) override {
    ASSIGN_OR_RETURN(auto filter, ProcessFilter::Create(request.filter(), caller.only_uid));
    // An open-ended capture can take them in as they come.
    if (request.duration_ns() != 0) AwaitAgents();
    if (const auto running = Running(); running && running->is_closing()) {
      running->AwaitFinish(kClosingPatience);
    }
    ASSIGN_OR_RETURN(const std::shared_ptr<LiveCapture> capture,
                     Begin(caller, request, std::move(filter)));
    capture->AwaitPrepared();
    v1::PrepareResponse response;
    response.set_protocol_version(kProtocolVersion);
    response.set_capture_id(capture->id());
    *response.mutable_host() = capture->Report().host();
    std::string pids;
    for (const v1::Process& process : response.host().processes()) {
      absl::StrAppend(&pids, pids.empty() ? "" : ",", process.pid());
    }
    Log(Severity::kInfo, "capture prepared",
        {{"capture", capture->id()},
         {"owner", request.owner()},
         {"caller", caller.description},
         {"pids", pids},
         {"options", request.options().ShortDebugString()}});
    return response;
  }

  absl::StatusOr<std::shared_ptr<Capture>> Find(const Caller& caller,
                                                const std::string& capture_id) override {
    return FindSpooled(caller, capture_id);
  }

  absl::Status Release(const Caller& caller, const v1::ReleaseRequest& request) override {
    ASSIGN_OR_RETURN(const auto capture, FindSpooled(caller, request.capture_id()));
    if (request.has_before_offset()) {
      capture->spool().Free(request.before_offset());
    } else {
      Forget(*capture);
    }
    return absl::OkStatus();
  }

  std::shared_ptr<Capture> Latest() override {
    const absl::MutexLock lock(&mutex_);
    return latest_;
  }

  Totals totals() override {
    return {.agents = hub_->List().size(),
            .captures_running = Running() != nullptr ? 1U : 0U,
            .captures = captures_finished_,
            .events = events_,
            .dropped = dropped_,
            .spool_bytes = spool_budget_->used_bytes};
  }

  void Shutdown() override {
    {
      const absl::MutexLock lock(&mutex_);
      is_shut_down_ = true;
    }
    if (const auto running = Running()) {
      running->Interrupt("the capture ended early, because the daemon was told to stop");
      running->AwaitFinish(absl::InfiniteDuration());
    }
  }

 private:
  absl::Status CreateSpoolFolder() const {
    std::error_code error;
    if (std::filesystem::exists(options_.spool_dir, error)) return absl::OkStatus();
    RETURN_IF_ERROR(CreateFolders(options_.spool_dir));
    // It holds the names and command lines of every user's jobs.
    std::filesystem::permissions(options_.spool_dir, std::filesystem::perms::owner_all, error);
    return absl::OkStatus();
  }

  void AwaitAgents() const {
    const absl::Duration uptime = absl::Nanoseconds(abi::ReadClockNs(CLOCK_MONOTONIC) - born_ns_);
    absl::SleepFor(kAgentArrival - uptime);
  }

  std::shared_ptr<LiveCapture> Running() {
    const absl::MutexLock lock(&mutex_);
    return latest_ != nullptr && !latest_->is_finished() ? latest_ : nullptr;
  }

  void Welcome(const std::shared_ptr<Agent>& agent) {
    const auto running = Running();
    if (running == nullptr || !running->AddLatecomer(agent)) {
      agent->Send(abi::Message(abi::MessageType::kIdle, 0));
    }
  }

  absl::StatusOr<std::shared_ptr<LiveCapture>> Begin(const Caller& caller,
                                                     const v1::PrepareRequest& request,
                                                     ProcessFilter filter) {
    const absl::MutexLock lock(&mutex_);
    if (is_shut_down_) return absl::UnavailableError("the daemon is shutting down");
    if (latest_ != nullptr && !request.session_id().empty() &&
        latest_->session_id() == request.session_id()) {
      return absl::AlreadyExistsError(options_.host_name + " is part of this session already");
    }
    if (latest_ != nullptr && !latest_->is_finished()) {
      return absl::FailedPreconditionError(latest_->Occupancy() + ": try again then");
    }
    RETURN_IF_ERROR(CreateSpoolFolder());
    ASSIGN_OR_RETURN(
        latest_, LiveCapture::Create({options_, spool_budget_, caller, request, std::move(filter),
                                      ++last_serial_,
                                      [this](const auto& report) { CountFinished(report); }}));
    captures_[latest_->id()] = latest_;
    latest_->AddAll(hub_->List());
    return latest_;
  }

  void CountFinished(const v1::CaptureReport& report) {
    uint64_t events = 0;
    uint64_t dropped = 0;
    for (const v1::Process& process : report.host().processes()) {
      events += process.events();
      dropped += process.dropped();
    }
    ++captures_finished_;
    events_ += events;
    dropped_ += dropped;
    Log(Severity::kInfo, "capture finished",
        {{"status", report.host().status()},
         {"processes", absl::StrCat(report.host().processes_size())},
         {"events", absl::StrCat(events)},
         {"dropped", absl::StrCat(dropped)},
         {"bytes", absl::StrCat(report.spool_bytes())}});
    // An idle daemon should be small again.
    malloc_trim(0);
  }

  absl::StatusOr<std::shared_ptr<SpooledCapture>> FindSpooled(const Caller& caller,
                                                              const std::string& id) {
    const absl::MutexLock lock(&mutex_);
    const auto found = captures_.find(id);
    if (found == captures_.end() ||
        (caller.only_uid && caller.only_uid != found->second->only_uid())) {
      return absl::NotFoundError(
          "the daemon does not have this capture: it was fetched already, it expired, or the "
          "daemon restarted without its spool");
    }
    found->second->RenewLease();
    return found->second;
  }

  // The caller's reference keeps the capture alive until the lock is released.
  void Forget(SpooledCapture& capture) {
    capture.Discard();
    const absl::MutexLock lock(&mutex_);
    if (latest_.get() == &capture) latest_.reset();
    captures_.erase(capture.id());
  }

  void ExpireCaptures() {
    const absl::Duration pause =
        std::clamp(options_.spool_expiry / 4, absl::Milliseconds(50), absl::Minutes(1));
    while (!ending_.WaitForNotificationWithTimeout(pause)) {
      std::vector<std::shared_ptr<SpooledCapture>> expired;
      {
        const absl::MutexLock lock(&mutex_);
        for (const auto& [id, capture] : captures_) {
          const bool is_running = capture == latest_ && !latest_->is_finished();
          if (!is_running && capture->TimeUnused() > options_.spool_expiry) {
            expired.push_back(capture);
          }
        }
      }
      for (const auto& capture : expired) {
        Log(Severity::kWarning, "capture expired unfetched", {{"capture", capture->id()}});
        Forget(*capture);
      }
    }
  }

  const CoordinatorOptions options_;
  const std::string daemon_id_ = RandomId();
  const int64_t born_ns_ = abi::ReadClockNs(CLOCK_MONOTONIC);
  const std::shared_ptr<SpoolBudget> spool_budget_ = std::make_shared<SpoolBudget>();
  std::atomic<uint64_t> last_serial_ = 0;
  std::atomic<uint64_t> captures_finished_ = 0;
  std::atomic<uint64_t> events_ = 0;
  std::atomic<uint64_t> dropped_ = 0;

  absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<SpooledCapture>> captures_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<LiveCapture> latest_ ABSL_GUARDED_BY(mutex_);
  bool is_shut_down_ ABSL_GUARDED_BY(mutex_) = false;

  std::unique_ptr<AgentHub> hub_;
  absl::Notification ending_;
  std::thread janitor_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Create(
    const CoordinatorOptions& options) {
  auto coordinator = std::make_unique<HostCoordinator>(options);
  RETURN_IF_ERROR(coordinator->Open());
  return coordinator;
}

}  // namespace planetrace
