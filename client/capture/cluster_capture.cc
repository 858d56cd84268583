#include "client/capture/cluster_capture.h"

#include <pwd.h>

#include <algorithm>
#include <deque>
#include <set>
#include <thread>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "client/session/jobs.h"
#include "client/session/session.h"
#include "client/transport/parallel.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"
#include "proto/base/text.h"

namespace planetrace {
namespace {

using Phase = CaptureObserver::Phase;
using Stage = HostCapture::Stage;
using Wish = CaptureObserver::Wish;

constexpr absl::Duration kTick = absl::Milliseconds(5);
// Between Start and the window, for the agents to switch on.
constexpr int64_t kAgentLeadNs = 50'000'000;
constexpr int64_t kInterpreterLeadNs = 150'000'000;
constexpr int64_t kLeadPerHostNs = 1'000'000;
constexpr int64_t kSavePeriodNs = 1'000'000'000;
constexpr int64_t kStopGraceNs = 500'000'000;
constexpr int64_t kStragglerNs = 2'000'000'000;
constexpr size_t kReferenceCandidates = 2;

std::string OwnerName() {
  char machine[256] = "";
  gethostname(machine, sizeof machine - 1);
  // Not getpwuid alone: a container's user often has no entry.
  std::string user = Environment("USER");
  if (user.empty()) {
    const passwd* entry = getpwuid(geteuid());
    user = entry != nullptr ? entry->pw_name : absl::StrCat("uid ", geteuid());
  }
  return ValidUtf8(absl::StrCat(user, "@", machine));
}

v1::PrepareRequest PrepareRequestFor(const ClusterPlan& plan) {
  v1::PrepareRequest request;
  request.set_protocol_version(kProtocolVersion);
  request.set_session_id(RandomId());
  request.set_owner(OwnerName());
  *request.mutable_options() = plan.options;
  *request.mutable_filter() = plan.filter;
  request.set_duration_ns(absl::ToInt64Nanoseconds(plan.duration.value_or(absl::ZeroDuration())));
  request.set_timeout_ns(absl::ToInt64Nanoseconds(plan.prepare_timeout));
  request.set_lease_ns(absl::ToInt64Nanoseconds(plan.lease));
  return request;
}

// A rank or pid that was asked for and is on no host. With several filters, another may exclude it.
void WarnOfAbsentees(const v1::ProcessFilter& filter, v1::Manifest& manifest) {
  constexpr size_t kMaxListed = 16;
  if (!filter.command_regex().empty() || filter.ranks().empty() == filter.pids().empty()) return;
  const bool by_rank = !filter.ranks().empty();
  const auto& asked = by_rank ? filter.ranks() : filter.pids();
  std::set<int32_t> absent(asked.begin(), asked.end());
  for (const v1::Host& host : manifest.hosts()) {
    for (const v1::Process& process : host.processes()) {
      absent.erase(by_rank ? process.rank() : process.pid());
    }
  }
  if (absent.empty()) return;
  const size_t listed = std::min(absent.size(), kMaxListed);
  manifest.add_warnings(absl::StrCat(
      "no host has ", by_rank ? "rank " : "pid ",
      absl::StrJoin(absent.begin(), std::next(absent.begin(), listed), ", "),
      listed < absent.size() ? absl::StrCat(" or ", absent.size() - listed, " more") : "",
      ": it has ended, runs on another host, or was not started with `planetrace run`"));
}

// Not if the user chose processes, be it by a filter or by recording one command, and not with an
// XLA server, which does not say which ranks it is.
bool ExpectsAllRanks(const ClusterPlan& plan, const std::vector<LinkedHost>& hosts) {
  return plan.filter.ByteSizeLong() == 0 && plan.outlives_client &&
         std::all_of(hosts.begin(), hosts.end(),
                     [](const LinkedHost& host) { return host.link->IsDaemon(); });
}

// Leads the hosts' threads from one phase to the next.
class Conductor {
 public:
  Conductor(const ClusterPlan& plan, std::vector<LinkedHost> hosts, SessionFolder folder,
            CaptureObserver& observer)
      : context_{plan, PrepareRequestFor(plan), folder.path(), hosts.size()},
        expects_all_ranks_(ExpectsAllRanks(plan, hosts)),
        folder_(std::move(folder)),
        observer_(observer) {
    for (LinkedHost& host : hosts) hosts_.emplace_back(context_, hosts_.size(), std::move(host));
  }

  absl::StatusOr<v1::Manifest> Run() {
    absl::Status status = folder_.ReserveSpace(hosts_.size());
    if (status.ok()) status = Open();
    const bool has_begun =
        status.ok() && std::any_of(hosts_.begin(), hosts_.end(), [](auto& host) {
          return host.stage() == Stage::kRecording || host.Outcome().has_stream();
        });
    if (has_begun) Record();
    EndThreads();
    v1::Manifest manifest = Snapshot();
    if (has_begun) {
      WarnOfAbsentees(context_.plan.filter, manifest);
      RETURN_IF_ERROR(folder_.Finish(manifest));
    } else {
      manifest.clear_start_ns();
      for (size_t i = 0; i < hosts_.size(); ++i) {
        unlink((folder_.path() / SessionFolder::StreamName(i)).c_str());
      }
      folder_.Discard();
    }
    ForEachInParallel(hosts_.size(), [&](size_t i) { hosts_[i].Release(!has_begun); });
    RETURN_IF_ERROR(status);
    return manifest;
  }

 private:
  // Up to the instant at which the window is open everywhere.
  absl::Status Open() {
    const ClusterPlan& plan = context_.plan;
    // Tracers and daemons are not held for longer than it may take to prepare them.
    const int64_t prepare_ns =
        plan.not_before_ns - absl::ToInt64Nanoseconds(plan.prepare_timeout + 2 * kPrepareAllowance);
    RETURN_IF_ERROR(Await(Phase::kWaiting, [&] { return ClientNowNs() >= prepare_ns; }));
    for (HostCapture& host : hosts_) threads_.emplace_back([&host] { host.Run(); });
    RETURN_IF_ERROR(Await(Phase::kPreparing, [&] { return !Any(Stage::kPreparing); }));
    if (!Any(Stage::kPrepared)) return absl::OkStatus();
    RETURN_IF_ERROR(ChooseReference());

    const bool has_interpreter = plan.options.python() || plan.options.torch();
    const int64_t lead_ns = LinkLeadNs() + (has_interpreter ? kInterpreterLeadNs : kAgentLeadNs);
    // Twice, so that the time of a tick does not make it late.
    RETURN_IF_ERROR(
        Await(Phase::kWaiting, [&] { return ClientNowNs() + 2 * lead_ns >= plan.not_before_ns; }));
    window_.start_ns = std::max(plan.not_before_ns, ClientNowNs() + lead_ns);
    if (plan.duration) window_.stop_ns = window_.start_ns + context_.prepare.duration_ns();
    context_.schedule.Update([&](Schedule::State& state) { state.window = window_; });
    // The hosts' idea of that instant may be off by half a trip.
    const int64_t open_ns = window_.start_ns + SlowestTripNs();
    RETURN_IF_ERROR(Await(Phase::kPreparing, [&] {
      return ClientNowNs() >= open_ns && (Any(Stage::kRecording) || !Any(Stage::kPrepared));
    }));
    // A slow host delays only the announcement, and a wish to stop now keeps what the others have.
    while (Any(Stage::kPrepared) && ClientNowNs() < open_ns + kStragglerNs &&
           Tick(Phase::kPreparing) == Wish::kGoOn) {
    }
    return absl::OkStatus();
  }

  // The reference is the nearest host that answers peers, provided that some peer reaches it.
  absl::Status ChooseReference() {
    std::vector<size_t> prepared;
    for (size_t i = 0; i < hosts_.size(); ++i) {
      if (hosts_[i].stage() == Stage::kPrepared) prepared.push_back(i);
    }
    if (prepared.size() == 1) {
      context_.clock.SetReference(prepared[0], ClientNowNs());
      return absl::OkStatus();
    }
    std::vector<std::pair<int64_t, size_t>> candidates;
    for (const size_t i : prepared) {
      if (hosts_[i].peer().addresses().empty()) continue;
      candidates.emplace_back(context_.clock.RoundTripNs(i), i);
    }
    std::sort(candidates.begin(), candidates.end());
    candidates.resize(std::min(candidates.size(), kReferenceCandidates));
    int round = 0;
    for (const auto& candidate : candidates) {
      context_.schedule.Update([&](Schedule::State& state) {
        state.peer_round = ++round;
        state.reference = candidate.second;
        state.peer = hosts_[candidate.second].peer();
      });
      RETURN_IF_ERROR(Await(Phase::kPreparing, [&] {
        return std::all_of(prepared.begin(), prepared.end(),
                           [&](size_t i) { return hosts_[i].peer_round() == round; });
      }));
      if (std::any_of(prepared.begin(), prepared.end(),
                      [&](size_t i) { return context_.clock.HasPeerTrips(i); })) {
        context_.clock.SetReference(candidate.second, ClientNowNs());
        break;
      }
    }
    return absl::OkStatus();
  }

  void Record() {
    // Before anyone hears that it records, so that a client killed then leaves enough for `fetch`.
    folder_.Save(Snapshot()).IgnoreError();
    int64_t save_ns = ClientNowNs() + kSavePeriodNs / 4;
    Wish wish = Tick(Phase::kRecording);
    while (Any(Stage::kPrepared) || Any(Stage::kRecording)) {
      const int64_t now_ns = ClientNowNs();
      if (wish != Wish::kGoOn) CloseWindowAt(now_ns + LinkLeadNs());
      // The hosts must first hear that the window has closed.
      if (wish == Wish::kAbandon && now_ns >= window_.stop_ns + kStopGraceNs) return;
      if (now_ns >= save_ns) {
        folder_.Save(Snapshot()).IgnoreError();  // The last save has space held back for it.
        save_ns = ClientNowNs() + std::max(kSavePeriodNs, 20 * (ClientNowNs() - now_ns));
      }
      const bool is_closed = window_.stop_ns != 0 && now_ns >= window_.stop_ns;
      wish = Tick(is_closed ? Phase::kDownloading : Phase::kRecording);
    }
    CloseWindowAt(ClientNowNs());  // In case every host has ended by itself.
  }

  void CloseWindowAt(int64_t stop_ns) {
    if (window_.stop_ns != 0 && window_.stop_ns <= stop_ns) return;
    window_.stop_ns = stop_ns;
    context_.schedule.Update([&](Schedule::State& state) { state.window = window_; });
  }

  void EndThreads() {
    context_.schedule.Update([](Schedule::State& state) { state.is_abandoned = true; });
    for (size_t i = 0; i < threads_.size(); ++i) {
      // Again and again, since a thread may be just about to begin a call.
      for (; hosts_[i].stage() != Stage::kDone; absl::SleepFor(kTick)) {
        for (HostCapture& host : hosts_) host.CancelCalls();
      }
      threads_[i].join();
    }
  }

  template <typename Condition>
  absl::Status Await(Phase phase, Condition is_reached) {
    while (!is_reached()) {
      if (Tick(phase) == Wish::kGoOn) continue;
      return absl::CancelledError("stopped before the window opened, so nothing was captured");
    }
    return absl::OkStatus();
  }

  Wish Tick(Phase phase) {
    const Wish wish = observer_.OnTick({phase, window_, [this] { return Progress(); }});
    absl::SleepFor(kTick);
    return wish;
  }

  bool Any(Stage stage) const {
    return std::any_of(hosts_.begin(), hosts_.end(),
                       [stage](const HostCapture& host) { return host.stage() == stage; });
  }

  int64_t SlowestTripNs() const {
    int64_t slowest_ns = 0;
    for (size_t i = 0; i < hosts_.size(); ++i) {
      slowest_ns = std::max(slowest_ns, context_.clock.RoundTripNs(i));
    }
    return slowest_ns;
  }

  // How long it takes to tell every host something.
  int64_t LinkLeadNs() const {
    return 2 * SlowestTripNs() + kLeadPerHostNs * static_cast<int64_t>(hosts_.size() + 4);
  }

  std::vector<HostProgress> Progress() const {
    std::vector<HostProgress> progress;
    for (const HostCapture& host : hosts_) {
      if (!host.is_duplicate()) progress.push_back(host.Progress());
    }
    return progress;
  }

  v1::Manifest Snapshot() const {
    v1::Manifest manifest;
    manifest.set_start_ns(window_.start_ns);
    manifest.set_stop_ns(window_.stop_ns != 0 ? window_.stop_ns : ClientNowNs());
    for (const HostCapture& host : hosts_) {
      if (host.is_duplicate()) continue;
      v1::Host& outcome = *manifest.add_hosts() = host.Outcome();
      if (!context_.plan.options.arguments()) LeaveOutUnaskedArguments(outcome);
    }
    MakeHostNamesUnique(manifest);
    ReconcileJobNames(manifest);
    if (expects_all_ranks_) AddMissingRankWarnings(manifest);
    return manifest;
  }

  CaptureContext context_;
  const bool expects_all_ranks_;
  SessionFolder folder_;
  CaptureObserver& observer_;
  std::deque<HostCapture> hosts_;
  std::vector<std::thread> threads_;
  CommonWindow window_;
};

}  // namespace

absl::StatusOr<v1::Manifest> CaptureCluster(const ClusterPlan& plan, std::vector<LinkedHost> hosts,
                                            SessionFolder folder, CaptureObserver& observer) {
  ASSIGN_OR_RETURN(const UniqueFd lock, LockSession(folder.path()));
  return Conductor(plan, std::move(hosts), std::move(folder), observer).Run();
}

}  // namespace planetrace
