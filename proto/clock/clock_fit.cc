#include "proto/clock/clock_fit.h"

#include <algorithm>
#include <cmath>

namespace planetrace {
namespace {

using Constraint = ClockFit::Constraint;

constexpr int kSearchSteps = 80;
constexpr double kUsualDrift = 50e-6;
// The fastest trips of two bursts differ by about this part of their length.
constexpr double kUsualJitter = 0.1;
constexpr double kRoundingNs = 3;

// Keeps the upper convex hull, which is all that a line from above can rest on.
void AddToHull(std::vector<Constraint>& hull, Constraint added) {
  const auto is_before = [](const Constraint& a, const Constraint& b) {
    return a.time < b.time || (a.time == b.time && a.offset < b.offset);
  };
  hull.insert(std::upper_bound(hull.begin(), hull.end(), added, is_before), added);
  size_t kept = 0;
  for (const Constraint next : hull) {
    for (; kept >= 2; --kept) {
      const Constraint& a = hull[kept - 2];
      const Constraint& b = hull[kept - 1];
      if ((b.offset - a.offset) * (next.time - a.time) >
          (next.offset - a.offset) * (b.time - a.time)) {
        break;
      }
    }
    hull[kept++] = next;
  }
  hull.resize(kept);
}

// At `time`, the lowest line of this slope that clears the hull.
double LowestLineAbove(const std::vector<Constraint>& hull, double slope, double time) {
  double height = -HUGE_VAL;
  for (const Constraint& point : hull) {
    height = std::max(height, point.offset + slope * (time - point.time));
  }
  return height;
}

// A ternary search for the maximum.
template <typename Concave>
double ArgMax(double low, double high, Concave function) {
  for (int step = 0; step < kSearchSteps; ++step) {
    const double third = (high - low) / 3;
    if (function(low + third) < function(high - third)) {
      low += third;
    } else {
      high -= third;
    }
  }
  return (low + high) / 2;
}

// How far from `inside` toward `outside` the predicate stays true, erring outward.
template <typename Predicate>
double EdgeOf(double inside, double outside, Predicate holds) {
  for (int step = 0; step < kSearchSteps; ++step) {
    const double middle = (inside + outside) / 2;
    (holds(middle) ? inside : outside) = middle;
  }
  return outside;
}

// Clocks from 1970 to 2096, whose differences cannot overflow.
bool IsPlausible(const v1::ClockSample& sample) {
  constexpr int64_t kLatestNs = 4'000'000'000'000'000'000;
  return sample.sent_ns() >= 0 && sample.sent_ns() <= sample.received_ns() &&
         sample.received_ns() < kLatestNs && sample.remote_ns() >= 0 &&
         sample.remote_ns() < kLatestNs;
}

}  // namespace

void ClockFit::AddTripToHost(const v1::ClockSample& sample) {
  if (!IsPlausible(sample)) return;
  Add(sample.remote_ns(), sample.received_ns(), sample.remote_ns(), sample.sent_ns());
}

void ClockFit::AddTripFromHost(const v1::ClockSample& sample) {
  if (!IsPlausible(sample)) return;
  Add(sample.sent_ns(), sample.remote_ns(), sample.received_ns(), sample.remote_ns());
}

void ClockFit::Add(int64_t lower_host_ns, int64_t lower_base_ns, int64_t upper_host_ns,
                   int64_t upper_base_ns) {
  if (lower_.empty()) {
    origin_ns_ = lower_host_ns;
    origin_offset_ns_ = lower_host_ns - lower_base_ns;
  }
  AddToHull(lower_, {static_cast<double>(lower_host_ns - origin_ns_),
                     static_cast<double>(lower_host_ns - lower_base_ns - origin_offset_ns_)});
  AddToHull(upper_, {static_cast<double>(upper_host_ns - origin_ns_),
                     -static_cast<double>(upper_host_ns - upper_base_ns - origin_offset_ns_)});
}

std::optional<v1::HostClock> ClockFit::Solve(int64_t start_ns, int64_t stop_ns) const {
  if (lower_.empty()) return std::nullopt;
  const auto lowest = [&](double drift, double time) {
    return LowestLineAbove(lower_, drift, time);
  };
  const auto highest = [&](double drift, double time) {
    return -LowestLineAbove(upper_, -drift, time);
  };
  const auto width = [&](double drift) { return highest(drift, 0) - lowest(drift, 0); };

  // If no line fits, a clock has changed its rate. The limits are then loosened until one does, and
  // the error bound grows by as much.
  const double widest = ArgMax(-kMaxDrift, kMaxDrift, width);
  const double slack = std::max(0.0, -width(widest));
  const auto fits = [&](double drift) { return width(drift) + 2 * slack >= 0; };
  const double min_drift = EdgeOf(widest, -kMaxDrift, fits);
  const double max_drift = EdgeOf(widest, kMaxDrift, fits);

  // Slow trips over a short time say little about drift, and a wrong guess would stretch every
  // duration. So the estimate is shrunk toward zero by how uncertain it is.
  const double span = std::max(1.0, lower_.back().time - lower_.front().time);
  const double uncertainty = kUsualJitter * std::abs(width(widest)) / span / kUsualDrift;
  const double drift = std::clamp(widest / (1 + uncertainty * uncertainty), min_drift, max_drift);
  const double offset = std::round((lowest(drift, 0) + highest(drift, 0)) / 2);

  double bound = 0;
  for (const int64_t base_ns : {start_ns, stop_ns}) {
    const double time =
        (static_cast<double>(base_ns + origin_offset_ns_ - origin_ns_) + offset) / (1 - drift);
    const double estimate = offset + drift * time;
    const auto above = [&](double other) { return highest(other, time) - estimate; };
    const auto below = [&](double other) { return estimate - lowest(other, time); };
    bound = std::max({bound, above(ArgMax(min_drift, max_drift, above)),
                      below(ArgMax(min_drift, max_drift, below))});
  }

  v1::HostClock clock;
  clock.set_reference_ns(origin_ns_);
  clock.set_offset_ns(origin_offset_ns_ + std::llround(offset));
  clock.set_drift_ppb(drift * 1e9);
  // The window's ends are themselves known on the host's clock only to within the bound.
  clock.set_error_bound_ns(std::llround((bound + slack) * (1 + 2 * kMaxDrift) + kRoundingNs));
  return clock;
}

}  // namespace planetrace
