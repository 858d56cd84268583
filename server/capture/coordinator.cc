#include "server/capture/coordinator.h"

#include <malloc.h>

#include <map>

#include "absl/algorithm/container.h"
#include "proto/base/history_reason.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "server/agents/slurm_job.h"
#include "server/capture/live_capture.h"
#include "server/capture/process_listing.h"
#include "server/log.h"

namespace planetrace {
namespace {

// Jobs that were there before the daemon need this long to find it.
constexpr absl::Duration kAgentArrival = absl::Milliseconds(abi::kReconnectMs + 150);

bool MaySee(const Caller& caller, const SpooledCapture& capture) {
  return !caller.only_uid || caller.only_uid == capture.only_uid();
}

class HostCoordinator : public Coordinator {
 public:
  explicit HostCoordinator(CoordinatorOptions options) : options_(std::move(options)) {
    spool_budget_->max_bytes = options_.max_spool_bytes;
  }

  ~HostCoordinator() override { HostCoordinator::Shutdown(); }

  absl::Status Open() {
    RETURN_IF_ERROR(CreateSpoolFolder());
    for (auto& capture :
         SpooledCapture::LoadAll(options_.spool_dir, spool_budget_, *options_.clock)) {
      const absl::MutexLock lock(&mutex_);
      captures_[capture->id()] = capture;
    }
    janitor_->Wake();
    return absl::OkStatus();
  }

  void OnAgentEvent(const std::shared_ptr<Agent>& agent, Agent::Event event) override {
    if (event == Agent::Event::kHello) FindSlurmJobOfNewcomer(*agent);
    std::shared_ptr<Recording> recording;  // Destroyed, if at all, once the lock is released.
    const absl::MutexLock lock(&mutex_);
    if (event == Agent::Event::kHello && !recordings_.contains(agent->id())) {
      unreached_.NoteHello(*agent);
      agent->WatchForExit(exit_context_);
      recordings_[agent->id()] = std::make_shared<Recording>(recording_context_, agent);
    }
    const auto found = recordings_.find(agent->id());
    if (found == recordings_.end()) {  // It left without a hello.
      if (agent->departure() != Agent::Departure::kSentGarbage) unreached_.NoteHangUp(*agent);
      return;
    }
    recording = found->second;
    if (event == Agent::Event::kDeparture) recordings_.erase(found);
    if (event != Agent::Event::kHello) return recording->Wake();
    recording->AnswerHello([&, running = Running()] {
      for (const auto& capture : running) capture->AddLatecomer(recording);
      if (history_ != nullptr) history_->Follow(recording);
    });
  }

  absl::StatusOr<v1::ListProcessesResponse> ListProcesses(
      const Caller& caller, const v1::ListProcessesRequest& request) override {
    ASSIGN_OR_RETURN(const auto filter, ProcessFilter::Create(request.filter(), caller.only_uid));
    AwaitAgents();
    FindSlurmJobsFor(caller, request.filter());
    v1::ListProcessesResponse response =
        BuildListing({options_, history_.get(), unreached_, Agents(), DescribeRunning(caller)},
                     caller, filter, request);
    response.set_daemon_id(daemon_id_);
    return response;
  }

  absl::StatusOr<v1::PrepareResponse> Prepare(const Caller& caller,
                                              const v1::PrepareRequest& request,
                                              absl::FunctionRef<bool()> is_cancelled) override {
    ASSIGN_OR_RETURN(auto filter, ProcessFilter::Create(request.filter(), caller.only_uid));
    // An open-ended capture can take them in as they come.
    if (request.duration_ns() != 0 || request.steps() != 0) AwaitAgents();
    FindSlurmJobsFor(caller, request.filter());
    ASSIGN_OR_RETURN(const std::shared_ptr<LiveCapture> capture,
                     Begin(caller.WithGroups(), request, std::move(filter)));
    capture->AwaitPrepared(is_cancelled);
    v1::PrepareResponse response;
    response.set_capture_id(capture->id());
    if (request.history_ns() != 0) response.set_history_reach_ns(capture->HistoryReachNs());
    response.set_steps(request.steps());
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

  std::shared_ptr<Capture> FindAny(absl::FunctionRef<bool(const Capture&)> matches) override {
    const absl::MutexLock lock(&mutex_);
    for (const auto& [id, capture] : captures_) {
      if (matches(*capture)) return capture;
    }
    return nullptr;
  }

  Totals totals() override {
    const absl::MutexLock lock(&mutex_);
    return {.agents = recordings_.size(),
            .captures_running = Running().size(),
            .captures = captures_finished_,
            .events = events_,
            .dropped = dropped_,
            .spool_bytes = spool_budget_->used_bytes,
            .history_bytes = history_ != nullptr ? history_->bytes() : 0};
  }

  void Shutdown() override {
    std::vector<std::shared_ptr<LiveCapture>> running;
    {
      const absl::MutexLock lock(&mutex_);
      is_shut_down_ = true;
      running = Running();
    }
    for (const auto& capture : running) {
      capture->Interrupt("the capture ended early, because the daemon was told to stop");
    }
    for (const auto& capture : running) capture->AwaitFinish();
    if (history_ != nullptr) history_->Shutdown();
  }

 private:
  std::unique_ptr<History> NewHistory() const {
    if (!options_.history.is_on()) return nullptr;
    return std::make_unique<History>(options_.history, recording_context_,
                                     options_.history.has_counters
                                         ? CounterSourcesUnder(options_.host_root)
                                         : std::vector<CounterSource>());
  }

  absl::Status CreateSpoolFolder() const {
    std::error_code error;
    if (std::filesystem::exists(options_.spool_dir, error)) return absl::OkStatus();
    RETURN_IF_ERROR(CreateFolders(options_.spool_dir));
    // It holds the names and command lines of every user's jobs.
    std::filesystem::permissions(options_.spool_dir, std::filesystem::perms::owner_all, error);
    return absl::OkStatus();
  }

  void AwaitAgents() const {
    const MachineClock& machine = *options_.clock;
    machine.Sleep(kAgentArrival - absl::Nanoseconds(machine.SteadyNs() - born_ns_));
  }

  std::vector<std::shared_ptr<Agent>> Agents() {
    const absl::MutexLock lock(&mutex_);
    std::vector<std::shared_ptr<Agent>> agents;
    agents.reserve(recordings_.size());
    for (const auto& [id, recording] : recordings_) agents.push_back(recording->shared_agent());
    return agents;
  }

  std::vector<std::shared_ptr<LiveCapture>> Running() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::vector<std::shared_ptr<LiveCapture>> running;
    for (const auto& [id, capture] : live_captures_) {
      if (!capture->is_finished()) running.push_back(capture);
    }
    return running;
  }

  std::vector<std::string> DescribeRunning(const Caller& caller) {
    const absl::MutexLock lock(&mutex_);
    std::vector<std::string> descriptions;
    for (const auto& capture : Running()) {
      if (MaySee(caller, *capture)) descriptions.push_back(capture->Description());
    }
    return descriptions;
  }

  absl::Status CheckAdmission(const Caller& caller, const v1::PrepareRequest& request) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (is_shut_down_) return absl::UnavailableError("the daemon is shutting down");
    if (request.history_ns() != 0 && history_ == nullptr) {
      return absl::FailedPreconditionError(kNoHistoryReason);
    }
    for (const auto& [id, capture] : live_captures_) {
      if (request.session_id().empty() || capture->session_id() != request.session_id()) continue;
      return absl::AlreadyExistsError(options_.host_name + " is part of this session already");
    }
    const auto is_callers = [&](const auto& capture) {
      return capture->only_uid() == caller.only_uid;
    };
    if (absl::c_count_if(Running(), is_callers) < kMaxCapturesPerUser) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrCat(
        options_.host_name, " is running ", kMaxCapturesPerUser,
        " captures for this user, which is the limit: try again when one has ended (`planetrace "
        "ps` lists them)"));
  }

  absl::StatusOr<std::shared_ptr<LiveCapture>> Begin(const Caller& caller,
                                                     const v1::PrepareRequest& request,
                                                     ProcessFilter filter) {
    const absl::MutexLock lock(&mutex_);
    RETURN_IF_ERROR(CheckAdmission(caller, request));
    RETURN_IF_ERROR(CreateSpoolFolder());
    ASSIGN_OR_RETURN(const std::shared_ptr<LiveCapture> capture,
                     LiveCapture::Create(capture_context_, caller, request, std::move(filter)));
    captures_[capture->id()] = live_captures_[capture->id()] = capture;
    std::vector<std::shared_ptr<Recording>> recordings;
    for (const auto& [id, recording] : recordings_) recordings.push_back(recording);
    capture->AddAll(recordings);
    return capture;
  }

  // An agent of the first release names no job, so its environment may have to tell. Reading that
  // waits for a stuck process. So it is never done under the lock, and only for those who ask for
  // a Slurm job: by their own call, or here, if their capture may be waiting for latecomers.
  void FindSlurmJobOfNewcomer(Agent& agent) {
    bool is_awaited = false;
    {
      const absl::MutexLock lock(&mutex_);
      if (recordings_.contains(agent.id())) return;
      is_awaited = was_asked_for_slurm_job_ && !Running().empty();
    }
    const std::filesystem::path proc = options_.host_root / "proc";
    if (is_awaited || !SlurmJobAround(proc, agent.host_pid()).empty()) agent.FindSlurmJob(proc);
  }

  void FindSlurmJobsFor(const Caller& caller, const v1::ProcessFilter& wanted) {
    if (wanted.slurm_jobs().empty()) return;
    was_asked_for_slurm_job_ = true;
    for (const std::shared_ptr<Agent>& agent : Agents()) {
      if (caller.MaySee(agent->uid()) && agent->slurm_job().empty() &&
          agent->Describe().job().empty()) {
        agent->FindSlurmJob(options_.host_root / "proc");
      }
    }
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
    if (found == captures_.end() || !MaySee(caller, *found->second)) {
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
    live_captures_.erase(capture.id());
    captures_.erase(capture.id());
  }

  Pause DoUpkeep() {
    clock_.Read();  // So that it has a good rate before the next capture, and not during it.
    std::vector<std::shared_ptr<SpooledCapture>> expired;
    {
      const absl::MutexLock lock(&mutex_);
      for (const auto& [id, capture] : captures_) {
        const auto live = live_captures_.find(id);
        const bool is_running = live != live_captures_.end() && !live->second->is_finished();
        if (!is_running && capture->TimeUnused() > options_.spool_expiry)
          expired.push_back(capture);
      }
    }
    for (const auto& capture : expired) {
      Log(Severity::kWarning, "capture expired unfetched", {{"capture", capture->id()}});
      Forget(*capture);
    }
    return {std::clamp(options_.spool_expiry / 4, absl::Milliseconds(50), absl::Minutes(1))};
  }

  const CoordinatorOptions options_;
  const std::string daemon_id_ = RandomId();
  DaemonClock clock_{*options_.clock, BestClockKind()};
  const int64_t born_ns_ = options_.clock->SteadyNs();
  BufferBudget buffer_budget_{options_.buffer_budget_bytes};
  const std::shared_ptr<SpoolBudget> spool_budget_ = std::make_shared<SpoolBudget>();
  std::atomic<int> read_from_outside_ = 0;
  UnreachedAgents unreached_{options_.runtime_dir, *options_.clock};
  CaptureSign sign_{options_.runtime_dir};
  const std::shared_ptr<ExitContext> exit_context_ =
      std::make_shared<ExitContext>([this] { return clock_.NowNs(); }, options_.host_root);
  const RecordingContext recording_context_{*options_.scheduler, clock_, buffer_budget_,
                                            options_.spool_dir, options_.history.is_on()};
  const std::unique_ptr<History> history_ = NewHistory();  // Null if there is none.
  const LiveCapture::Context capture_context_{
      options_,
      recording_context_,
      history_.get(),
      sign_,
      spool_budget_,
      [this](const v1::CaptureReport& report) { CountFinished(report); },
      [this] { return Agents(); },
      read_from_outside_,
      unreached_};
  std::atomic<bool> was_asked_for_slurm_job_ = false;
  std::atomic<uint64_t> captures_finished_ = 0;
  std::atomic<uint64_t> events_ = 0;
  std::atomic<uint64_t> dropped_ = 0;

  absl::Mutex mutex_;
  std::map<uint32_t, std::shared_ptr<Recording>> recordings_ ABSL_GUARDED_BY(mutex_);
  // Both by id. The second has those that this daemon has run, whether they have finished or not.
  std::map<std::string, std::shared_ptr<SpooledCapture>> captures_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::shared_ptr<LiveCapture>> live_captures_ ABSL_GUARDED_BY(mutex_);
  bool is_shut_down_ ABSL_GUARDED_BY(mutex_) = false;

  // Last, so that it ends before the rest is destroyed.
  const std::unique_ptr<Task> janitor_ = options_.scheduler->NewTask([this] { return DoUpkeep(); });
};

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Create(
    const CoordinatorOptions& options) {
  auto coordinator = std::make_unique<HostCoordinator>(options);
  RETURN_IF_ERROR(coordinator->Open());
  return coordinator;
}

}  // namespace planetrace
