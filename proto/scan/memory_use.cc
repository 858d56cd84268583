#include "proto/scan/memory_use.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::report {
namespace {

// As docs/counters.md lists them.
constexpr absl::string_view kResidentCounter = "resident memory (MiB)";
constexpr absl::string_view kCardCounter = "memory used (MiB)";

std::string CardOfPlane(absl::string_view plane) {
  return absl::StrCat("GPU ", absl::StripPrefix(plane, kGpuPlanePrefix));
}

}  // namespace

// When there are too many points, those of one period give way to their lowest. Periods grow with
// their age, since training may fill only the end of a recording.
void MemoryUse::Thinned::Add(const Point& point) {
  constexpr int64_t kFinestPs = 1'000'000'000;
  constexpr double kPeriods = 0.75 * kMaxPoints;
  constexpr double kOldestOverLatestPeriod = 32;
  const auto keep = [&](const Point& next, bool shares_period) {
    if (!shares_period) {
      points.push_back(next);
    } else if (next.mebibytes < points.back().mebibytes) {
      points.back() = next;
    }
  };
  keep(point, !points.empty() && points.back().time_ps / kFinestPs == point.time_ps / kFinestPs);
  if (points.size() <= kMaxPoints) return;
  const double span_ns = ToNs(point.time_ps - points[0].time_ps);
  const auto period_of = [&](const Point& old) {
    const double age = ToNs(point.time_ps - old.time_ps) / span_ns;
    return std::floor(kPeriods * std::log1p(kOldestOverLatestPeriod * age) /
                      std::log1p(kOldestOverLatestPeriod));
  };
  for (const Point& old : std::exchange(points, {})) {
    keep(old, !points.empty() && period_of(points.back()) == period_of(old));
  }
}

MemoryUse::Thinned* MemoryUse::SeriesOf(const std::string& gpu, const std::string& uuid) {
  const std::string& key = uuid.empty() ? gpu : uuid;
  if (series_.size() == kMaxSeries && !series_.contains(key)) return nullptr;
  Thinned& series = series_[key];
  series.gpu = gpu;
  series.gpu_uuid = uuid;
  return &series;
}

void MemoryUse::AddCard(const Chunk& chunk) {
  std::string uuid;
  double bytes = 0;
  for (const Stat& stat : chunk.plane_stats) {
    const NamedStat named = chunk.Resolve(stat);
    if (named.key == stat::kGpuUuid) uuid = std::string(named.value.text);
    if (named.key == stat::kMemorySize) bytes = named.value.AsDouble();
  }
  if (uuid.empty()) return;
  Thinned* series = SeriesOf(CardOfPlane(chunk.plane_name), uuid);
  if (series != nullptr && bytes > 0) series->limit_mebibytes = bytes / (1 << 20);
}

void MemoryUse::AddCounter(const Event& sample) {
  if (sample.start_ps < selected_.start_ps || sample.start_ps >= selected_.end_ps) return;
  absl::string_view name = sample.name();
  const Plane& plane = *sample.track->plane;
  Thinned* series = nullptr;
  if (name == kResidentCounter) {
    series = SeriesOf("", "");
  } else if (name == kCardCounter && plane.name.starts_with(kGpuPlanePrefix)) {
    series = SeriesOf(CardOfPlane(plane.name), plane.gpu_uuid);
  } else if (absl::ConsumeSuffix(&name, kCardCounter) && absl::StartsWith(name, "GPU ")) {
    series = SeriesOf(std::string(absl::StripTrailingAsciiWhitespace(name)), "");
  }
  if (series == nullptr) return;
  constexpr double kMostMebibytes = 1e9;  // A damaged session can hold any number.
  const double mebibytes = sample.FindStat(stat::kCounterValue).value_or(StatValue()).AsDouble();
  if (mebibytes > 0 && mebibytes < kMostMebibytes) series->Add({sample.start_ps, mebibytes});
}

std::vector<MemorySeries> MemoryUse::Finish() {
  std::vector<MemorySeries> all;
  all.reserve(series_.size());
  for (const auto& [key, series] : std::exchange(series_, {})) {
    all.push_back(static_cast<const MemorySeries&>(series));
  }
  return all;
}

void ShareOutCardMemory(std::span<const std::vector<MemorySeries>> of_hosts, Profile& profile) {
  std::vector<bool> is_shared_out(of_hosts.size());
  for (ProcessProfile& process : profile.processes) {
    std::vector<MemorySeries>& memory = process.signs.memory;
    for (const MemorySeries& card : of_hosts[process.host]) {
      if (card.gpu_uuid.empty()) {
        if (!is_shared_out[process.host]) memory.emplace_back(card).is_own = false;
      } else if (const auto own = std::ranges::find(memory, card.gpu_uuid, &MemorySeries::gpu_uuid);
                 own != memory.end() && own->points.empty()) {
        own->gpu = card.gpu;  // The host numbers its cards as nvidia-smi does.
        own->points = card.points;
      }
    }
    is_shared_out[process.host] = true;
    std::erase_if(memory, [](const MemorySeries& series) { return series.points.empty(); });
  }
}

}  // namespace planetrace::report
