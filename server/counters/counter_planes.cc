#include "server/counters/counter_planes.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "proto/xplane/vocabulary.h"
#include "server/convert/timeline.h"

namespace planetrace {
namespace {

// A card's samples are shown from this long before a process is seen to hold it, to this long
// after.
constexpr int64_t kHoldMarginNs = 10'000 * kNsPerMs;
// Processes, interfaces and cgroups come and go.
constexpr int64_t kForgetCounterNs = 60'000 * kNsPerMs;

}  // namespace

void CounterPlanes::Add(int64_t time_ns, const Readings& readings) {
  Subject& subject = readings.card ? cards_[readings.card->index] : processes_[readings.process_id];
  subject.card = readings.card;
  if (readings.card && readings.card->is_held) {
    subject.held_ns = time_ns;
    if (cards_go_to_holders_) subject.owners = readings.card->holders;
  }
  for (const Reading& reading : readings.values) {
    Sample sample{time_ns, reading.name, reading.value};
    if (reading.is_total) {
      const Total now{time_ns, reading.value};
      const Total before =
          std::exchange(subject.totals.try_emplace(reading.name, now).first->second, now);
      if (before.time_ns >= time_ns || before.value > now.value) continue;
      // Viewers draw a sample up to the next, so a rate belongs at the start of its interval.
      sample.time_ns = before.time_ns;
      const double seconds = static_cast<double>(time_ns - before.time_ns) / 1e9;
      sample.value = std::round((now.value - before.value) / seconds * 1000) / 1000;
    }
    if (!subject.shown.contains(reading.name)) {
      if ((reading.is_rare && sample.value == 0) || subject.shown.size() == kMaxSeries) continue;
    }
    subject.shown[reading.name] = time_ns;
    subject.samples.push_back(std::move(sample));
  }
}

void CounterPlanes::Write(const std::deque<Sample>& samples, ChunkBuilder& plane) {
  const int64_t anchor_ns = samples[0].time_ns;
  const uint32_t run =
      plane.RunOf({.kind = LineKind::kCounters, .name = kCounterLine, .timestamp_ns = anchor_ns});
  for (const Sample& sample : samples) {
    plane.Add(run, (sample.time_ns - anchor_ns) * 1000, 0, sample.name,
              {{stat::kCounterValue, StatValue::Double(sample.value)}});
  }
}

void CounterPlanes::FlushCard(Subject& subject) {
  if (subject.samples.empty()) return;
  const Card& card = *subject.card;
  ChunkBuilder plane(absl::StrCat(kGpuPlanePrefix, card.index), card.index);
  const NamedStat uuid{stat::kGpuUuid, {StatKind::kString, 0, card.uuid}};
  // Readers take chunks with no rows first, and so know the UUID before they meet a sample.
  if (!std::exchange(subject.is_announced, true)) {
    plane.AddPlaneStat(uuid);
    deliver_(plane.Finish(), 0);
  }
  plane.AddPlaneStat(uuid);
  Write(std::exchange(subject.samples, {}), plane);
  deliver_(plane.Finish(), 0);
}

void CounterPlanes::MoveToHost(Subject& subject, int64_t now_ns, int64_t patience_ns) {
  for (std::deque<Sample>& samples = subject.samples; !samples.empty(); samples.pop_front()) {
    Sample& sample = samples[0];
    const bool is_held = subject.held_ns && sample.time_ns <= *subject.held_ns + kHoldMarginNs;
    const int64_t wait_ns = is_held ? patience_ns : std::max(patience_ns, kHoldMarginNs);
    if (wait_ns > 0 && sample.time_ns >= now_ns - wait_ns) return;
    if (!is_held) continue;
    sample.name.insert(0, absl::StrCat("GPU ", subject.card->index, " "));
    for (const uint32_t id : subject.owners) processes_[id].samples.push_back(sample);
  }
}

void CounterPlanes::Flush(int64_t now_ns, const std::set<std::string>& busy_uuids,
                          int64_t patience_ns) {
  for (auto& [index, subject] : cards_) {
    if (busy_uuids.contains(subject.card->uuid)) FlushCard(subject);
    MoveToHost(subject, now_ns, patience_ns);
  }
  const int64_t stale_ns = now_ns - kForgetCounterNs;
  for (auto& [id, subject] : processes_) {
    std::erase_if(subject.totals,
                  [&](const auto& total) { return total.second.time_ns < stale_ns; });
    std::erase_if(subject.shown, [&](const auto& shown) { return shown.second < stale_ns; });
    if (subject.samples.empty()) continue;
    ChunkBuilder plane(kHostPlane);
    Write(std::exchange(subject.samples, {}), plane);
    deliver_(plane.Finish(), id);
  }
  std::erase_if(processes_, [](const auto& process) {
    return process.second.totals.empty() && process.second.shown.empty();
  });
}

size_t CounterPlanes::size() const {
  size_t size = 0;
  for (const auto* subjects : {&processes_, &cards_}) {
    for (const auto& [id, subject] : *subjects) {
      size += 1 + subject.totals.size() + subject.shown.size() + subject.samples.size();
    }
  }
  return size;
}

}  // namespace planetrace
