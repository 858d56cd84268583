#include "client/scan/memory_use.h"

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

void MemoryUse::Thinned::Add(const Point& point) {
  if (points.empty() || points.back().time_ps / period_ps != point.time_ps / period_ps) {
    points.push_back(point);
  } else if (point.mebibytes < points.back().mebibytes) {
    points.back() = point;
  }
  if (points.size() <= kMaxPoints) return;
  period_ps *= 2;
  for (const Point& old : std::exchange(points, {})) Add(old);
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
