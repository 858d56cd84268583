#include "server/convert/collectives.h"

#include <bit>
#include <optional>

#include "tracer/abi/gpu_records.h"

namespace planetrace {
namespace {

// Removes an argument that is meant for the daemon, and returns its value.
std::optional<uint64_t> TakeArgument(WideRecord& record, absl::string_view key) {
  const auto found = std::ranges::find(record.stats, key, &NamedStat::key);
  if (found == record.stats.end()) return std::nullopt;
  const uint64_t value = found->value.bits;
  record.stats.erase(found);
  return value;
}

// It may have been issued long before the recording, and is then written by another thread.
void AddIssuedCollective(int64_t written_ns, WideRecord& record, HostEvents& host) {
  HostEvents::Thread issuer{static_cast<uint32_t>(record.id)};
  record.id = TakeArgument(record, abi::kRangeIdKey).value_or(0);
  const auto age_ns = static_cast<int64_t>(std::min<uint64_t>(
      TakeArgument(record, abi::kAgeKey).value_or(0), PlaneBuilder::kReachNs / 2));
  host.StartRange(issuer, LineKind::kCollectives, Selection::kDistributed, written_ns - age_ns,
                  record);
}

}  // namespace

void AddCollective(const abi::RecordHead& head, WideRecord& record, HostEvents::Thread& thread,
                   HostEvents& host, ScopeHistory* history, const PlaneOutput& output) {
  const int64_t written_ns = output.scale.NsOf(head.ticks);
  if (head.track == abi::Track::kDistributed) return AddIssuedCollective(written_ns, record, host);
  const auto launch = std::bit_cast<abi::CollectiveLaunch>(record.id);
  const std::optional<uint64_t> range = TakeArgument(record, abi::kRangeIdKey);
  const std::optional<uint64_t> launch_ticks = TakeArgument(record, abi::kLaunchTicksKey);
  if (range) {
    record.id = *range;
    host.StartRange(thread, LineKind::kNccl, Selection::kNccl, written_ns, record);
  } else {
    host.Instant(thread, LineKind::kNccl, abi::Source::kNccl, written_ns, record);
  }
  if (history == nullptr) return;

  const ScopeHistory::Scope label{
      LineKind::kNccl, launch.thread_id, record.name, record.stats, {.tracers = Selection::kNccl}};
  if (launch.lead == 0) {
    // The launch came just before the record. CUPTI may also know of launches from before the
    // plugin was on, and those belong to other collectives.
    return history->AddCollective(label, output.collectives_since_ns, written_ns);
  }
  // Agents that do not send the exact ticks have only the lead, which is rounded.
  const uint64_t from_ticks =
      launch_ticks.value_or(head.ticks - (uint64_t{launch.lead} << abi::kLeadShift));
  history->AddCollective(label, output.scale.NsOf(from_ticks), std::nullopt);
}

HostEvents::RangeEnd ReadRangeEnd(const abi::RecordHead& head, uint64_t id, int64_t time_ns) {
  using Kind = HostEvents::RangeEnd::Kind;
  if ((id & abi::kCollectiveRangeBit) == 0) return {time_ns};
  switch (static_cast<abi::CollectiveEnd>(head.depth)) {
    case abi::CollectiveEnd::kUntimed:
      return {time_ns, Kind::kUntimed};
    case abi::CollectiveEnd::kAborted:
      return {time_ns, Kind::kAborted};
    default:
      return {time_ns};
  }
}

}  // namespace planetrace
