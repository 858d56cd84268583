#include "client/import/trace/event_stager.h"

#include "proto/base/status.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

constexpr size_t kMaxTraceGroups = 4096;
// However many groups there are, no more events than this wait in memory.
constexpr uint64_t kEventsBetweenFlushes = 1 << 18;

EventGroup::Side SideOf(const TracePlace& place) {
  if (place.category == TraceCategory::kLegacyDeviceOp) return EventGroup::Side::kLegacyDevice;
  if (place.device) return EventGroup::Side::kDevice;
  return place.kind == LineKind::kScopes ? EventGroup::Side::kUnknown : EventGroup::Side::kHost;
}

}  // namespace

std::optional<size_t> EventStager::GroupOf(const TracePlace& place, int era) {
  const bool launches =
      place.category == TraceCategory::kOp || place.category == TraceCategory::kApi;
  if (launches && place.pid != launching_pid_) {
    has_launched_.resize(trace_.pids.size());
    trace_.is_concatenated = trace_.is_concatenated && !has_launched_[place.pid];
    has_launched_[place.pid] = true;
    launching_pid_ = place.pid;
  }
  // Two joined traces may both have a device, or the frames of idle threads, under the pid 0.
  const bool may_be_shared =
      place.device || (!launches && trace_.pids[place.pid].number.value_or(0) <= 0);
  const EventGroup group{
      place.pid, SideOf(place), place.device.value_or(0),
      may_be_shared && trace_.is_concatenated ? launching_pid_ : EventGroup::kNoPid, era};
  const GroupKey key(group.pid, group.side, group.device, group.preceding_pid, era);
  if (const auto found = groups_.find(key); found != groups_.end()) return found->second;
  if (groups_.size() >= kMaxTraceGroups) return std::nullopt;
  trace_.groups.push_back(group);
  trace_.groups.back().origin_ns = eras_[era].origin_ns;
  planes_.push_back(&scratch_.PlaneOf("staged", 0, trace_.groups.size()));
  return groups_[key] = trace_.groups.size() - 1;
}

absl::Status EventStager::Write(const TracePlace& place, absl::int128 start_ps,
                                absl::int128 duration_ps, absl::string_view name,
                                const std::vector<NamedStat>& stats) {
  const int64_t length_ps =
      static_cast<int64_t>(std::clamp<absl::int128>(duration_ps, 0, INT64_MAX));
  const std::optional<int> era =
      length_ps <= kMaxTraceSpanPs ? eras_.Add(start_ps, length_ps) : std::nullopt;
  const std::optional<size_t> index = era ? GroupOf(place, *era) : std::nullopt;
  if (!index) {
    ++(era ? trace_.excess_events : trace_.untimed_events);
    return absl::OkStatus();
  }
  EventGroup& group = trace_.groups[*index];
  const auto offset_ps = static_cast<int64_t>(start_ps - absl::int128(group.origin_ns) * 1000);
  const int64_t end_ps = offset_ps + length_ps;
  ++group.events;
  group.spans += length_ps > 0 && place.kind != LineKind::kOverhead ? 1 : 0;
  group.operators += place.category == TraceCategory::kOp ? 1 : 0;
  group.calls += place.category == TraceCategory::kApi ? 1 : 0;
  if (place.kind == LineKind::kPython) {
    ++group.frames;
    group.last_frame_end_ps = std::max(group.last_frame_end_ps, end_ps);
  }
  if (place.kind != LineKind::kOverhead) {
    group.time_ns.Add({group.origin_ns + offset_ps / 1000, group.origin_ns + end_ps / 1000});
  }
  for (const NamedStat& stat : stats) {
    if (!stat.value.is_integer()) continue;
    const int64_t value = stat.value.AsInt();
    if (IsSameKey(stat.key, stat::kForwardThread))
      trace_.pids[place.pid].default_torch_thread = value;
    if (IsSameKey(stat.key, stat::kCorrelationId)) group.correlations.Add(value);
    if (IsSameKey(stat.key, stat::kSequenceNumber)) group.sequence_numbers.Add(value);
    if (place.kind == LineKind::kSteps && IsSameKey(stat.key, stat::kStepNumber))
      group.steps.Add(value);
  }
  ChunkBuilder& plane = *planes_[*index];
  plane.Add(plane.RunOf({place.line, place.kind}), offset_ps, length_ps, name, stats);
  if (++written_ % kEventsBetweenFlushes == 0) return scratch_.Flush();
  return scratch_.FlushIfFull(plane, *index + 1, kTraceChunkShare);
}

// Events at the time 0 are real only in a trace that counts from its own start.
void EventStager::DropOtherEras() {
  constexpr int64_t kMaxDeviceLeadNs = int64_t{60} * 1'000'000'000;
  constexpr int64_t kMaxHostLeadNs = 60 * kMaxDeviceLeadNs;
  const int era = eras_.Largest();
  trace_.origin_ns = eras_[era].origin_ns;
  IntegerRange time_ns;
  for (const EventGroup& group : trace_.groups) {
    if (group.era == era) time_ns.Add(group.time_ns);
  }
  for (EventGroup& group : trace_.groups) {
    if (group.era == era) continue;
    const int64_t lead_ns =
        group.side == EventGroup::Side::kDevice ? kMaxDeviceLeadNs : kMaxHostLeadNs;
    group.is_dropped =
        group.era != TraceEras::kZero || std::abs(trace_.origin_ns) > kMaxTraceSpanNs ||
        (!time_ns.empty() && std::max<int64_t>(group.time_ns.max, 0) + lead_ns < time_ns.min);
    if (group.is_dropped) trace_.untimed_events += group.events;
  }
}

absl::StatusOr<StagedTrace> EventStager::Finish() && {
  DropOtherEras();
  RETURN_IF_ERROR(scratch_.Close("staged"));
  ASSIGN_OR_RETURN(trace_.events, std::move(scratch_).Finish());
  return std::move(trace_);
}

}  // namespace planetrace
