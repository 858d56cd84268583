#include "client/capture/host_group.h"

#include <algorithm>

#include "client/session/jobs.h"
#include "client/session/session.h"
#include "proto/base/process_choice.h"

namespace planetrace {
namespace {

constexpr absl::Duration kCancelPeriod = absl::Milliseconds(5);

// Whether a missing rank makes the capture partial. It does not if the user chose the processes, by
// a filter or by recording one command. Nor does it with an XLA server, which names no ranks.
bool ExpectsAllRanks(const ClusterPlan& plan, const std::vector<LinkedHost>& hosts) {
  return TakesWholeJobs(plan.filter) && (plan.outlives_client || plan.options.only_samples()) &&
         std::all_of(hosts.begin(), hosts.end(),
                     [](const LinkedHost& host) { return host.link->IsDaemon(); });
}

}  // namespace

HostGroup::HostGroup(CaptureContext& context, std::vector<LinkedHost> hosts)
    : context_(context), expects_all_ranks_(ExpectsAllRanks(context.plan, hosts)) {
  for (LinkedHost& host : hosts) hosts_.emplace_back(context, hosts_.size(), std::move(host));
}

void HostGroup::Start() {
  for (HostCapture& host : hosts_) tasks_.Start(host.Run());
}

StragglerWait HostGroup::NewWait(Predicate is_awaited) {
  const auto awaited = [this, is_awaited](size_t i) {
    return is_awaited(hosts_[i]) ? &hosts_[i].liveness() : nullptr;
  };
  return {hosts_.size(), awaited, context_.plan.prepare_timeout, context_.loop, tasks_};
}

void HostGroup::Release(bool has_begun) {
  for (HostCapture& host : hosts_) tasks_.Start(has_begun ? host.Release() : host.Discard());
  tasks_.RunAll();
}

void HostGroup::EndTasks() {
  context_.schedule.Update([](Schedule::State& state) { state.is_abandoned = true; });
  // The cancelling is repeated, since a task may go on to another call before it sees this.
  while (tasks_.running() != 0) {
    for (HostCapture& host : hosts_) host.CancelCalls();
    context_.loop.RunUntil([&] { return tasks_.running() == 0; },
                           context_.loop.NsAfter(kCancelPeriod));
  }
}

std::vector<HostStepStatus> HostGroup::StepStatuses() const {
  std::vector<HostStepStatus> statuses;
  statuses.reserve(hosts_.size());
  for (const HostCapture& host : hosts_) {
    if (!host.is_duplicate()) statuses.push_back(host.StepStatus());
  }
  return statuses;
}

std::vector<HostProgress> HostGroup::Progress() const {
  std::vector<HostProgress> progress;
  progress.reserve(hosts_.size());
  for (const HostCapture& host : hosts_) {
    if (!host.is_duplicate()) progress.push_back(host.Progress());
  }
  return progress;
}

v1::Manifest HostGroup::Snapshot() const {
  v1::Manifest manifest;
  const CommonWindow& window = context_.schedule.state().window;
  manifest.set_start_ns(window.start_ns);
  manifest.set_stop_ns(window.stop_ns != 0 ? window.stop_ns : context_.loop.NowNs());
  manifest.set_history_until_ns(context_.schedule.state().history_until_ns);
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

}  // namespace planetrace
