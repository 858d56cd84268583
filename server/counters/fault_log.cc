#include "server/counters/fault_log.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "proto/xplane/chunk_builder.h"
#include "proto/xplane/faults.h"
#include "proto/xplane/vocabulary.h"
#include "proto/xplane/xid_meaning.h"
#include "server/convert/timeline.h"

namespace planetrace {
namespace {

using Form = FaultReading::Form;

constexpr int64_t kMergeFaultsNs = 1000 * kNsPerMs;
// Over a shorter time, one slow read from a disk would count as pressure.
constexpr int64_t kMinStallIntervalNs = 500 * kNsPerMs;
// NVML and the kernel's log tell of the same Xid error within this time of each other.
constexpr int64_t kSameXidNs = 10'000 * kNsPerMs;
// A fault may kill the process, so a card counts as in use for this long after it was held.
constexpr int64_t kRecentlyHeldNs = 30'000 * kNsPerMs;
// Cgroups and ports come and go. It is long, since a source that is costly is read seldom.
constexpr int64_t kForgetWatchNs = 600'000 * kNsPerMs;

bool IsInstant(Form form) { return form == Form::kErrors || form == Form::kErrorTotal; }

// The stats that all events of one source share.
std::vector<NamedStat> SourceStats(const FaultReading& reading) {
  std::vector<NamedStat> stats = {{fault::kSource, StatValue::Text(reading.source)}};
  if (!reading.reason.empty()) stats.push_back({fault::kReason, StatValue::Text(reading.reason)});
  if (reading.xid) {
    const XidMeaning meaning = MeaningOfXid(*reading.xid);
    stats.push_back({fault::kXidNumber, StatValue::Int(*reading.xid)});
    stats.push_back({fault::kReason, StatValue::Text(meaning.text)});
    stats.push_back({fault::kXidOrigin, StatValue::Text(meaning.origin)});
  }
  if (reading.card) {
    stats.push_back({fault::kGpu, StatValue::Int(reading.card->index)});
    stats.push_back({stat::kGpuUuid, StatValue::Text(reading.card->uuid)});
  }
  return stats;
}

}  // namespace

void FaultLog::Add(int64_t time_ns, const Readings& readings, bool follows_gap) {
  if (readings.card && readings.card->is_held) held_ns_[readings.card->pci_address] = time_ns;
  for (FaultReading reading : readings.faults) {
    if (reading.card && !reading.is_from_kernel_log) {
      cards_[reading.card->pci_address] = *reading.card;
    } else if (reading.card) {
      const auto known = cards_.find(reading.card->pci_address);
      if (known == cards_.end()) reading.source = "PCI " + reading.card->pci_address;
      reading.card = known == cards_.end() ? std::nullopt : std::optional(known->second);
    }
    if (reading.card) {
      reading.source = absl::StrCat("GPU ", reading.card->index, reading.source.empty() ? "" : " ",
                                    reading.source);
    }
    Add(time_ns, std::move(reading), follows_gap);
  }
}

void FaultLog::Add(int64_t time_ns, FaultReading reading, bool follows_gap) {
  Key key{reading.name, reading.source, reading.reason, reading.xid.value_or(0)};
  if (watches_.size() >= kMaxWatched && !watches_.contains(key) &&
      reading.name != fault::kUnwatched) {
    ++unwatched_;
    return;
  }
  const auto [entry, is_new] = watches_.try_emplace(std::move(key));
  Watch& watch = entry->second;
  if (follows_gap) {
    CloseSpan(watch);
    watch.has_worked = watch.holds = false;
  }
  const bool has_baseline = !is_new && !follows_gap && reading.value >= watch.last.value;
  const uint64_t growth = has_baseline ? reading.value - watch.last.value : 0;
  // The daemon corrects its clock now and then, by a little and in either direction.
  time_ns = std::max(time_ns, watch.last_ns);
  const int64_t elapsed_ns = time_ns - watch.last_ns;
  switch (reading.form) {
    case Form::kErrors:
      if (!is_new && reading.is_from_kernel_log != watch.last.is_from_kernel_log &&
          elapsed_ns < kSameXidNs) {
        return;
      }
      AddErrors(watch, time_ns, reading.value, reading);
      break;
    case Form::kErrorTotal:
      AddErrors(watch, time_ns, growth, reading);
      break;
    case Form::kCondition:
    case Form::kOutage: {
      watch.has_worked |= reading.value == 0;
      const bool holds =
          reading.value != 0 && (watch.has_worked || reading.form == Form::kCondition);
      // A span runs from the first reading at which the condition holds to the first without it.
      const bool held = std::exchange(watch.holds, holds);
      if (held || holds) ExtendSpan(watch, {held ? watch.last_ns : time_ns, time_ns}, reading);
      break;
    }
    case Form::kStallTotal:
      if (has_baseline && elapsed_ns < kMinStallIntervalNs) return;
      watch.holds =
          has_baseline && static_cast<double>(growth) * 100 >=
                              static_cast<double>(elapsed_ns) * fault::kStallThresholdPercent;
      if (watch.holds) ExtendSpan(watch, {watch.last_ns, time_ns, growth}, reading);
      break;
  }
  if (watch.open_span && time_ns - watch.open_span->end_ns >= kMergeFaultsNs) CloseSpan(watch);
  watch.last = std::move(reading);
  watch.last_ns = time_ns;
}

void FaultLog::AddErrors(Watch& watch, int64_t time_ns, uint64_t count,
                         const FaultReading& reading) {
  if (count == 0) return;
  if (watch.events.empty() || time_ns - watch.events.back().start_ns >= kMergeFaultsNs) {
    watch.events.push_back({time_ns, time_ns});
  }
  watch.events.back().amount += count;
  watch.events.back().process_ids.insert(reading.process_ids.begin(), reading.process_ids.end());
}

void FaultLog::ExtendSpan(Watch& watch, const Event& part, const FaultReading& reading) {
  if (watch.line_id == 0) watch.line_id = ++last_line_id_;
  if (watch.open_span && part.start_ns - watch.open_span->end_ns >= kMergeFaultsNs) {
    CloseSpan(watch);
  }
  Event& span = watch.open_span ? *watch.open_span : watch.open_span.emplace(Event{part.start_ns});
  span.end_ns = part.end_ns;
  span.amount += part.amount;
  span.process_ids.insert(reading.process_ids.begin(), reading.process_ids.end());
}

void FaultLog::WritePiece(Watch& watch) {
  if (!watch.open_span) return;
  Event& span = *watch.open_span;
  if (span.is_continued && span.end_ns == span.start_ns) return;
  const Event rest{.start_ns = span.end_ns, .end_ns = span.end_ns, .is_continued = true};
  watch.events.push_back(std::exchange(span, rest));
}

void FaultLog::CloseSpan(Watch& watch) {
  WritePiece(watch);
  watch.open_span.reset();
}

bool FaultLog::IsInUse(const Card& card, int64_t time_ns,
                       const std::set<std::string>& busy_uuids) const {
  if (busy_uuids.contains(card.uuid)) return true;
  const auto held = held_ns_.find(card.pci_address);
  return !card.pci_address.empty() && held != held_ns_.end() &&
         held->second >= time_ns - kRecentlyHeldNs;
}

void FaultLog::Flush(int64_t now_ns, const std::set<std::string>& busy_uuids, int64_t patience_ns) {
  if (unwatched_ != 0) {
    Add(now_ns,
        {.name = fault::kUnwatched, .value = std::exchange(unwatched_, 0), .source = "host"},
        /*follows_gap=*/false);
  }
  std::map<uint32_t, ChunkBuilder> planes;
  for (auto& [key, watch] : watches_) {
    if (watch.open_span &&
        (patience_ns == 0 || watch.open_span->start_ns <= now_ns - patience_ns)) {
      WritePiece(watch);
    }
    const FaultReading& last = watch.last;
    for (Event& event : std::exchange(watch.events, {})) {
      const int64_t duration_ns = event.end_ns - event.start_ns;
      std::vector<NamedStat> stats = SourceStats(last);
      if (last.card) {
        const bool is_in_use = IsInUse(*last.card, event.start_ns, busy_uuids);
        stats.push_back({fault::kGpuInUse, StatValue::Int(is_in_use ? 1 : 0)});
      }
      if (IsInstant(last.form)) stats.push_back({fault::kCount, StatValue::Uint(event.amount)});
      if (last.form == Form::kStallTotal) {
        const double share = static_cast<double>(event.amount) / static_cast<double>(duration_ns);
        stats.push_back({fault::kStalledPercent, StatValue::Double(std::round(share * 1000) / 10)});
      }
      if (event.is_continued) stats.push_back({fault::kContinued, StatValue::Int(1)});

      LineInfo line{watch.line_id, LineKind::kFaults, std::string(fault::kLine), event.start_ns};
      if (watch.line_id != 0) absl::StrAppend(&line.name, " of ", last.source);
      if (event.process_ids.empty()) event.process_ids = {0};
      for (const uint32_t process_id : event.process_ids) {
        ChunkBuilder& plane = planes.try_emplace(process_id, kHostPlane).first->second;
        const uint32_t run = plane.RunOf(line);
        const int64_t anchor_ns = plane.chunk().runs[run].line.timestamp_ns;
        plane.Add(run, (event.start_ns - anchor_ns) * 1000, duration_ns * 1000, last.name, stats);
        if (plane.IsFull()) deliver_(plane.Finish(), process_id);
      }
    }
  }
  for (auto& [process_id, plane] : planes) {
    if (plane.row_count() != 0) deliver_(plane.Finish(), process_id);
  }
  std::erase_if(watches_,
                [&](const auto& entry) { return entry.second.last_ns < now_ns - kForgetWatchNs; });
}

size_t FaultLog::size() const {
  size_t size = cards_.size() + held_ns_.size();
  for (const auto& [key, watch] : watches_) size += 1 + watch.events.size();
  return size;
}

}  // namespace planetrace
