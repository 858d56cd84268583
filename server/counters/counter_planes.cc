#include "server/counters/counter_planes.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "proto/xplane/vocabulary.h"
#include "server/convert/timeline.h"

namespace planetrace {
namespace {

// How long a card's samples wait for its first traced work, which is delivered late.
constexpr int64_t kCardPatienceNs = 10'000 * kNsPerMs;
// Interfaces and cgroups come and go.
constexpr int64_t kForgetTotalNs = 60'000 * kNsPerMs;

}  // namespace

void CounterPlanes::Add(int64_t time_ns, const Readings& readings) {
  Subject& subject = readings.card ? cards_[readings.card->index] : processes_[readings.process_id];
  subject.card = readings.card;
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
      subject.shown.insert(reading.name);
    }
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

void CounterPlanes::Flush(int64_t now_ns, const std::set<std::string>& busy_uuids) {
  for (auto& [index, subject] : cards_) {
    if (busy_uuids.contains(subject.card->uuid)) FlushCard(subject);
    std::deque<Sample>& samples = subject.samples;
    for (; !samples.empty() && samples[0].time_ns < now_ns - kCardPatienceNs; samples.pop_front()) {
      if (!subject.card->is_held) continue;
      samples[0].name.insert(0, absl::StrCat("GPU ", index, " "));
      processes_[0].samples.push_back(std::move(samples[0]));
    }
  }
  for (auto& [id, subject] : processes_) {
    std::erase_if(subject.totals, [&](const auto& total) {
      return total.second.time_ns < now_ns - kForgetTotalNs;
    });
    if (subject.samples.empty()) continue;
    ChunkBuilder plane(kHostPlane);
    Write(std::exchange(subject.samples, {}), plane);
    deliver_(plane.Finish(), id);
  }
}

}  // namespace planetrace
