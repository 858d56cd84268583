#include "client/capture/window_opener.h"

#include <algorithm>

#include "proto/base/status.h"

namespace planetrace {
namespace {

// The time between Start and the window, in which the agents switch their tracers on. The Python
// and PyTorch tracers need longer, since they must wait for the interpreter.
constexpr int64_t kAgentLeadNs = 50'000'000;
constexpr int64_t kInterpreterLeadNs = 150'000'000;
// What it may cost to make one more host's call.
constexpr int64_t kLeadPerHostNs = 1'000'000;
// How long a host that is slow to start may delay the news that recording has begun.
constexpr int64_t kSlowStartNs = 2'000'000'000;
constexpr size_t kReferenceCandidates = 2;

}  // namespace

// Returns when every host is prepared, has failed or is silent.
absl::Status WindowOpener::PrepareHosts() {
  const ClusterPlan& plan = context_.plan;
  // Preparing attaches tracers to the jobs and starts the lease, so for a window that is far
  // ahead it is put off for as long as it safely can be.
  const int64_t prepare_ns =
      plan.not_before_ns - absl::ToInt64Nanoseconds(plan.prepare_timeout + 2 * kPrepareAllowance);
  RETURN_IF_ERROR(Await(Phase::kWaiting, [&] { return loop_.NowNs() >= prepare_ns; }));
  began_ns_ = loop_.NowNs();
  hosts_.Start();
  return AwaitHosts([](const HostCapture& host) { return host.stage() == Stage::kPreparing; });
}

// A silent host is left to catch up, unless there is no other to go on with.
absl::Status WindowOpener::AwaitHosts(HostGroup::Predicate is_awaited) {
  StragglerWait wait = hosts_.NewWait(is_awaited);
  return Await(Phase::kPreparing, [&] { return wait.IsOver(hosts_.Any(Stage::kPrepared)); });
}

absl::Status WindowOpener::OpenWindow() {
  const ClusterPlan& plan = context_.plan;
  RETURN_IF_ERROR(PrepareHosts());
  if (!hosts_.Any(Stage::kPrepared)) return absl::OkStatus();
  MeasureLinkLead();
  RETURN_IF_ERROR(ChooseReference());
  const bool has_interpreter = plan.options.python() || plan.options.torch();
  // A host that hears late of a window in the past has missed nothing.
  const bool is_all_past = plan.last && !plan.duration;
  const int64_t lead_ns =
      (is_all_past ? 0 : link_lead_ns_) + (has_interpreter ? kInterpreterLeadNs : kAgentLeadNs);
  // The wait ends two leads ahead, since it overshoots by up to a tick and one lead must remain.
  RETURN_IF_ERROR(
      Await(Phase::kWaiting, [&] { return loop_.NowNs() + 2 * lead_ns >= plan.not_before_ns; }));
  const int64_t start_ns = std::max(plan.not_before_ns, loop_.NowNs() + lead_ns);
  context_.schedule.Update([&](Schedule::State& state) {
    state.window.start_ns = start_ns;
    if (plan.duration || plan.last)
      state.window.stop_ns = start_ns + context_.prepare.duration_ns();
    if (plan.last) state.history_until_ns = start_ns;
  });
  // A host's clock is known only to within a round trip, so its window may open that much later.
  const int64_t open_ns = start_ns + (is_all_past ? 0 : SlowestTripNs());
  RETURN_IF_ERROR(Await(Phase::kPreparing, [&] {
    return loop_.NowNs() >= open_ns && (hosts_.HasAnyStarted() || hosts_.AreAllDone());
  }));
  // Some hosts are recording now, so a request to stop no longer cancels: their data is kept.
  while (hosts_.Any(Stage::kPrepared) && loop_.NowNs() < open_ns + kSlowStartNs &&
         tick_(Phase::kPreparing) == Action::kContinue) {
  }
  return absl::OkStatus();
}

absl::Status WindowOpener::BeginLooks() {
  context_.schedule.Update([&](Schedule::State& state) { state.window.start_ns = loop_.NowNs(); });
  hosts_.Start();
  return Await(Phase::kPreparing, [&] { return hosts_.HasAnyStarted() || hosts_.AreAllDone(); });
}

// The candidates are the hosts with --peer-listen, the nearest to the client first. One becomes
// the reference if any other host reaches it. With no reference, the client's clock is the common
// one.
absl::Status WindowOpener::ChooseReference() {
  std::vector<size_t> prepared;
  for (size_t i = 0; i < hosts_.size(); ++i) {
    if (hosts_[i].stage() == Stage::kPrepared) prepared.push_back(i);
  }
  if (prepared.size() == 1) {
    Nominate(prepared[0]);  // For those that come late.
    context_.clock.SetReference(prepared[0], loop_.NowNs());
    return absl::OkStatus();
  }
  std::vector<std::pair<int64_t, size_t>> candidates;
  for (const size_t i : prepared) {
    if (hosts_[i].peer().addresses().empty()) continue;
    candidates.emplace_back(context_.clock.RoundTripNs(i), i);
  }
  std::sort(candidates.begin(), candidates.end());
  candidates.resize(std::min(candidates.size(), kReferenceCandidates));
  for (const auto& candidate : candidates) {
    Nominate(candidate.second);
    RETURN_IF_ERROR(AwaitHosts([](const HostCapture& host) {
      return host.stage() == Stage::kPrepared && !host.has_joined_peer_round();
    }));
    if (std::any_of(prepared.begin(), prepared.end(),
                    [&](size_t i) { return context_.clock.HasPeerTrips(i); })) {
      context_.clock.SetReference(candidate.second, loop_.NowNs());
      return absl::OkStatus();
    }
  }
  context_.schedule.Update([](Schedule::State& state) { state.reference.reset(); });
  return absl::OkStatus();
}

void WindowOpener::Nominate(size_t reference) {
  context_.schedule.Update([&](Schedule::State& state) {
    ++state.peer_round;
    state.reference = reference;
    state.peer = hosts_[reference].peer();
  });
}

// For the time before the window opens, when a request to stop cancels the whole capture.
absl::Status WindowOpener::Await(Phase phase, absl::FunctionRef<bool()> is_reached) {
  while (!is_reached()) {
    if (tick_(phase) == Action::kContinue) continue;
    return absl::CancelledError("stopped before the window opened, so nothing was captured");
  }
  return absl::OkStatus();
}

int64_t WindowOpener::SlowestTripNs() const {
  int64_t slowest_ns = 0;
  for (size_t i = 0; i < hosts_.size(); ++i) {
    slowest_ns = std::max(slowest_ns, context_.clock.RoundTripNs(i));
  }
  return slowest_ns;
}

// Preparing took a connection and several calls for each host, so one call takes far less.
void WindowOpener::MeasureLinkLead() {
  int64_t preparing_ns = 0;
  for (size_t i = 0; i < hosts_.size(); ++i) {
    preparing_ns = std::max(preparing_ns, hosts_[i].prepared_ns() - began_ns_);
  }
  link_lead_ns_ = 2 * SlowestTripNs() + 4 * kLeadPerHostNs +
                  std::min(kLeadPerHostNs * static_cast<int64_t>(hosts_.size()), preparing_ns / 2);
}

}  // namespace planetrace
