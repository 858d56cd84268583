#include "client/diagnose/losses/steady_growth.h"

#include <array>
#include <cmath>

namespace planetrace::report {
namespace {

constexpr size_t kTrendParts = 5;
// Each rise from floor to floor must be this share of their mean. Allocators grow in jumps, and
// steps vary in length, so they are never equal.
constexpr double kMinShareOfMeanRise = 0.4;
// A cache that fills rises less and less. The last rise must be this share of the first.
constexpr double kMinShareOfFirstRise = 0.5;
// The whole rise must be this many times the median distance of a sample from the line.
constexpr double kMinRiseOverScatter = 8;

// A few samples can rise by chance, so all of a short series must lie close to the line.
constexpr size_t kShortSeries = 15;
constexpr double kMinRiseOverLargestScatter = 15;

double SecondsBetween(const MemorySeries::Point& from, const MemorySeries::Point& to) {
  return ToNs(to.time_ps - from.time_ps) / 1e9;
}

// The median of the slopes between points that are half of the series apart.
double SlopeOf(std::span<const MemorySeries::Point> points) {
  const size_t half = points.size() / 2;
  std::vector<double> slopes;
  slopes.reserve(points.size() - half);
  for (size_t i = half; i < points.size(); ++i) {
    slopes.push_back((points[i].mebibytes - points[i - half].mebibytes) /
                     SecondsBetween(points[i - half], points[i]));
  }
  return Median(std::move(slopes));
}

bool StandsOutOfScatter(std::span<const MemorySeries::Point> points, double slope, double rise) {
  std::vector<double> offsets;
  offsets.reserve(points.size());
  for (const MemorySeries::Point& point : points) {
    offsets.push_back(point.mebibytes - slope * SecondsBetween(points[0], point));
  }
  const double middle = Median(offsets);
  for (double& offset : offsets) offset = std::abs(offset - middle);
  if (points.size() < kShortSeries)
    return rise > kMinRiseOverLargestScatter * std::ranges::max(offsets);
  return rise > kMinRiseOverScatter * Median(std::move(offsets));
}

}  // namespace

std::optional<Trend> TrendOf(std::span<const MemorySeries::Point> points, const Interval& time) {
  constexpr auto kTime = &MemorySeries::Point::time_ps;
  const auto first = std::ranges::lower_bound(points, time.start_ps, {}, kTime);
  points = {first, std::ranges::upper_bound(first, points.end(), time.end_ps, {}, kTime)};
  if (points.size() <= kTrendParts) return std::nullopt;
  Trend trend{{points.front().time_ps, points.back().time_ps}, SlopeOf(points)};

  // A history has a tenth of a capture's samples, so parts go by time and not by count.
  struct Extremes {
    double floor = INFINITY;
    double peak = 0;
    const MemorySeries::Point* first = nullptr;
  };
  std::array<Extremes, kTrendParts> parts;
  const int64_t part_ps = trend.time.ps() / static_cast<int64_t>(kTrendParts) + 1;
  for (const MemorySeries::Point& point : points) {
    Extremes& part = parts[(point.time_ps - trend.time.start_ps) / part_ps];
    part = {std::min(part.floor, point.mebibytes), std::max(part.peak, point.mebibytes),
            part.first != nullptr ? part.first : &point};
  }
  if (std::ranges::any_of(parts, [](const Extremes& part) { return part.first == nullptr; })) {
    return std::nullopt;
  }
  trend.last_mebibytes = parts.back().peak;
  const auto rate = [&](size_t from, size_t to) {
    return (parts[to].floor - parts[from].floor) /
           SecondsBetween(*parts[from].first, *parts[to].first);
  };
  constexpr size_t kLast = kTrendParts - 1;
  const double rise = parts.back().floor - parts.front().floor;
  trend.is_steady = trend.mebibytes_per_second > 0 &&
                    StandsOutOfScatter(points, trend.mebibytes_per_second, rise) &&
                    rate(kLast - 1, kLast) >= kMinShareOfFirstRise * rate(0, 1) &&
                    parts.back().peak - parts.front().peak >= rise / 2 &&
                    // A floor lies at the start of its part, so only the peak shows that the last
                    // part still rises.
                    parts.back().peak - parts[kLast - 1].peak >= rise / kLast / 4;
  for (size_t i = 1; i < kTrendParts; ++i) {
    if (rate(i - 1, i) < kMinShareOfMeanRise * rate(0, kLast)) trend.is_steady = false;
  }
  return trend;
}

}  // namespace planetrace::report
