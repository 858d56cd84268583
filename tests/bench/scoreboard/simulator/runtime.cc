#include "tests/bench/scoreboard/simulator/runtime.h"

#include <algorithm>

namespace planetrace::simulator {
namespace {

constexpr double kLaunchShare = 0.08;  // The host's time to launch a kernel, over the kernel's.
constexpr double kCallNs = 40e3;
constexpr double kHostJitter = 0.15;
constexpr double kLinkJitter = 0.04;

}  // namespace

int Groups::Find(Axis axis, int size, const std::function<int(int)>& member_at) {
  const auto [entry, is_new] =
      by_first_member_.try_emplace({axis, member_at(0)}, static_cast<int>(job_.groups.size()));
  if (!is_new) return entry->second;
  Group& group = job_.groups.emplace_back();
  group.members.reserve(size);
  for (int i = 0; i < size; ++i) group.members.push_back(member_at(i));
  group.is_named = axis != Axis::kForward && axis != Axis::kBackward;
  group.spans_hosts = group.members.front() / kRanksPerHost != group.members.back() / kRanksPerHost;
  return entry->second;
}

Runtime::Runtime(const Plan& plan, Job& job, int rank)
    : plan_(plan),
      job_(job),
      rank_(job.ranks[rank]),
      number_(rank),
      noise_({plan.seed, rank, 1}),
      pace_(1 + noise_.Between(-plan.spread, plan.spread)) {}

Membership Runtime::Join(int group) {
  const std::vector<int>& members = job_.groups[group].members;
  const auto own = std::lower_bound(members.begin(), members.end(), number_);
  return {.group = group, .own_rank = static_cast<int>(own - members.begin()), .lane = lanes_++};
}

int Runtime::Append(Operation operation) {
  const int index = next_index();
  int& last = last_in_lane_[operation.lane];
  (last == kNone ? rank_.first_in_lane[operation.lane] : rank_.operations[last].next_in_lane) =
      index;
  last = index;
  operation.step = static_cast<int16_t>(step_);
  rank_.operations.push_back(operation);
  return index;
}

int Runtime::Host(Work work, double ns, int after) {
  if (wait_for_core > 0 && work >= Work::kForward && work <= Work::kOptimize) {
    const double scale = plan_.has_gpu ? 1 / kLaunchShare : 1;
    Append({.ns = static_cast<int64_t>(ns * wait_for_core * scale),
            .work = work,
            .waits_for_core = true});
  }
  return Append({.ns = static_cast<int64_t>(ns), .after = {after, kNone}, .work = work});
}

int Runtime::Compute(Work kernel, double ns) {
  const double own_ns = ns * pace_ * noise_.Factor(plan_.jitter);
  if (!plan_.has_gpu) return Host(host_work_, own_ns);
  // A launch takes as long whatever the size of the kernel.
  const double launch_ns =
      kLaunchShare * plan_.compute_ns / (2 * plan_.microbatches * plan_.layers + 1);
  const int launch = Host(host_work_, launch_ns * noise_.Factor(kHostJitter));
  return stream_tail_ = Append({.ns = static_cast<int64_t>(own_ns),
                                .after = {launch, stream_tail_},
                                .lane = kComputeLane,
                                .work = kernel});
}

double Runtime::BytesPerNs(int group) const {
  if (job_.groups[group].spans_hosts) return plan_.has_gpu ? 25 : 1.2;
  return plan_.has_gpu ? 150 : 3;
}

int64_t Runtime::BytesFor(int group, double ns) const {
  constexpr int64_t kPage = 4096;
  return static_cast<int64_t>(ns * BytesPerNs(group) / 2) / kPage * kPage + kPage;
}

int Runtime::Communicate(Membership& in, int lane, Work work, Call call) {
  const Group& group = job_.groups[in.group];
  const auto size = static_cast<double>(group.members.size());
  const double passes =
      work >= Work::kSend ? 1 : (work == Work::kAllReduce ? 2 : 1) * (1 - 1 / size);
  double ns = passes * static_cast<double>(call.bytes) / BytesPerNs(in.group);
  if (group.spans_hosts) ns *= 1 + link_slowdown;
  ns += (plan_.has_gpu ? 8e3 : 150e3) * std::log2(size);
  call.meets_in = in.group;
  call.meeting = in.meetings++;
  ns *= Dice({plan_.seed, in.group, call.meeting, 2}).Factor(kLinkJitter);
  rank_.calls.push_back(call);
  const int launch = Host(host_work_, kCallNs * noise_.Factor(kHostJitter));
  return Append({.ns = static_cast<int64_t>(ns),
                 .after = {launch, stream_tail_},
                 .call = static_cast<int32_t>(rank_.calls.size()) - 1,
                 .lane = static_cast<uint8_t>(lane),
                 .work = work});
}

int Runtime::Collective(Membership& in, Work work, int64_t bytes) {
  Call call{.bytes = bytes, .group = in.group, .own_rank = in.own_rank};
  // gloo counts a group's collectives together. NCCL counts each kind apart, but no all-to-all.
  if (!plan_.has_gpu) {
    call.sequence = plan_.first_step_number + in.meetings;
  } else if (work != Work::kAllToAll) {
    call.sequence = (work == Work::kBroadcast ? 1 : plan_.first_step_number) + in.counts[work]++;
  }
  return Communicate(in, in.lane, work, call);
}

int Runtime::Transfer(Membership& pair, const Membership& shown, int peer, Work work,
                      int64_t bytes) {
  Call call{.bytes = bytes, .group = shown.group, .own_rank = shown.own_rank, .peer = peer};
  if (!plan_.has_gpu) {
    const auto count = [&](Work way) { return plan_.first_step_number + pair.counts[way]++; };
    call.sequence = count(work == Work::kReceive ? Work::kReceive : Work::kSend);
    if (work == Work::kSendAndReceive) call.receive_sequence = count(Work::kReceive);
  }
  return Communicate(pair, shown.lane, work, call);
}

void Runtime::Await(int operation) {
  const Operation& awaited = rank_.operations[operation];
  if (!plan_.has_gpu) {
    const bool is_latest = operation + 1 == next_index();
    const Work wait = awaited.work >= Work::kSend                  ? Work::kWaitForTransfer
                      : is_latest && host_work_ != Work::kBackward ? Work::kWaitForCollective
                                                                   : Work::kWaitForGradients;
    Host(wait, kCallNs, operation);
  } else if (awaited.after[1] == stream_tail_) {
    stream_tail_ = operation;
  } else {
    stream_tail_ = Append(
        {.after = {operation, stream_tail_}, .lane = kComputeLane, .work = Work::kStreamWait});
  }
}

}  // namespace planetrace::simulator
