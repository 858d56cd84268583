#include "server/convert/cupti_clock.h"

#include <cstdlib>

namespace planetrace {
namespace {

constexpr int64_t kLatestCuptiNs = int64_t{1} << 62;
constexpr int64_t kLeastStepNs = 200'000;
constexpr int64_t kNsPerSlewedNs = 1000;  // NTP slews by at most half as much.
constexpr size_t kMaxStretches = 64;
constexpr size_t kMaxPairs = 4096;
constexpr int64_t kPastSlackNs = 600'000'000'000;
constexpr int64_t kFutureSlackNs = 10'000'000'000;

}  // namespace

bool CuptiClock::AddPair(uint64_t ticks, uint64_t cupti_time) {
  const Pair pair{static_cast<int64_t>(cupti_time), scale_.NsOf(ticks)};
  const bool is_ticks = std::abs(scale_.NsOf(cupti_time) - pair.daemon_ns) < kLeastStepNs;
  if (is_ticks || cupti_time >= kLatestCuptiNs) return false;
  const bool is_first = stretches_.empty();
  if (!is_first) {
    Stretch& stretch = stretches_.back();
    const int64_t passed_ns = pair.daemon_ns - stretch.back().daemon_ns;
    const int64_t cupti_passed_ns = pair.cupti_ns - stretch.back().cupti_ns;
    if (passed_ns <= 0) return false;
    if (std::abs(cupti_passed_ns - passed_ns) < kLeastStepNs + passed_ns / kNsPerSlewedNs) {
      if (stretch.size() == kMaxPairs)
        stretch.erase(stretch.begin() + 1, stretch.end() - kMaxPairs / 2);
      if (cupti_passed_ns > 0) stretch.push_back(pair);
      return false;
    }
  }
  if (stretches_.size() == kMaxStretches) stretches_.erase(stretches_.begin());
  stretches_.push_back({pair});
  return !is_first;
}

const CuptiClock::Stretch* CuptiClock::StretchOf(int64_t cupti_ns) const {
  const Stretch* nearest = nullptr;
  int64_t least_distance = INT64_MAX;
  // A step back makes times repeat, and then the later reading wins.
  for (const Stretch& stretch : stretches_) {
    const int64_t distance = std::max<int64_t>(
        {stretch.front().cupti_ns - cupti_ns, cupti_ns - stretch.back().cupti_ns, 0});
    if (distance > least_distance) continue;
    least_distance = distance;
    nearest = &stretch;
  }
  return nearest;
}

int64_t CuptiClock::Interpolate(const Stretch& stretch, int64_t cupti_ns) {
  const auto after =
      std::upper_bound(stretch.begin(), stretch.end(), cupti_ns,
                       [](int64_t time, const Pair& pair) { return time < pair.cupti_ns; });
  const Pair& before = after == stretch.begin() ? *after : *(after - 1);
  const int64_t since_ns = cupti_ns - before.cupti_ns;
  if (after == stretch.begin() || after == stretch.end()) return before.daemon_ns + since_ns;
  const double rate = static_cast<double>(after->daemon_ns - before.daemon_ns) /
                      static_cast<double>(after->cupti_ns - before.cupti_ns);
  return before.daemon_ns + std::llround(static_cast<double>(since_ns) * rate);
}

std::optional<Span> CuptiClock::Convert(uint64_t start, uint64_t end, int64_t now_ns) const {
  const int64_t latest_ns = now_ns + kFutureSlackNs;
  const auto span = [&](int64_t start_ns, double ns_per_unit) -> std::optional<Span> {
    if (start_ns < since_ns_ - kPastSlackNs || start_ns > latest_ns) return std::nullopt;
    if (end == 0) return Span{start_ns, std::max(start_ns, now_ns)};
    // The duration is CUPTI's own, so that it does not depend on when the pairs came.
    const double duration_ns =
        std::min(static_cast<double>(end - std::min(start, end)) * ns_per_unit,
                 static_cast<double>(latest_ns - start_ns));
    return Span{start_ns, start_ns + static_cast<int64_t>(duration_ns)};
  };
  std::optional<Span> converted;
  if (const auto start_ns = static_cast<int64_t>(start); start < kLatestCuptiNs) {
    const Stretch* stretch = StretchOf(start_ns);
    converted = span(stretch ? Interpolate(*stretch, start_ns) : start_ns, 1);
  }
  return converted ? converted : span(scale_.NsOf(start), scale_.ns_per_tick);
}

}  // namespace planetrace
