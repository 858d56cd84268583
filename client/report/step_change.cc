#include "client/report/step_change.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace planetrace::report {
namespace {

constexpr size_t kMinStretches = 10;
constexpr double kMaxCorrelation = 0.8;

// Student's t at 99%, to within 2% from three degrees of freedom on.
double StudentQuantile(double freedom) {
  return 2.326 * (1 + 1.6 / freedom + 3.7 / (freedom * freedom));
}

double MeanOfTimes(std::span<const double> times) {
  return std::accumulate(times.begin(), times.end(), 0.0) / static_cast<double>(times.size());
}

struct Stretches {
  double count = 0;
  double kept = 0;
  double mean_ns = 0;  // Of those that are kept.
  // Two estimates of the variance of `mean_ns`.
  double overall_variance = 0;
  double neighbours_variance = 0;
};

Stretches CutIntoStretches(std::span<const double> steps, size_t length) {
  std::vector<double> means;
  means.reserve(steps.size() / length);
  // The steps that are left over are the first, which may be warm-up.
  for (size_t at = steps.size() % length; at < steps.size(); at += length) {
    means.push_back(MeanOfTimes(steps.subspan(at, length)));
  }
  std::vector<double> kept = means;
  std::sort(kept.begin(), kept.end());
  kept.resize(means.size() - means.size() / 5);

  // As in Yuen's test, the error of a trimmed mean comes from values that are capped, not dropped.
  for (double& mean : means) mean = std::min(mean, kept.back());
  const double middle = MeanOfTimes(means);
  double squares = 0;
  double neighbour_squares = 0;
  for (size_t i = 0; i < means.size(); ++i) {
    squares += std::pow(means[i] - middle, 2);
    if (i > 0) neighbour_squares += std::pow(means[i] - means[i - 1], 2) / 2;
  }
  // From few values a correlation comes out too low, by about (1 + 3r) / n.
  const auto count = static_cast<double>(means.size());
  const double measured = squares > 0 ? 1 - neighbour_squares / squares : 0;
  const double correlation =
      std::clamp(measured + (1 + 3 * measured) / count, 0.0, kMaxCorrelation);
  const auto kept_count = static_cast<double>(kept.size());
  const double divisor = kept_count * (kept_count - 1);
  return {.count = count,
          .kept = kept_count,
          .mean_ns = MeanOfTimes(kept),
          .overall_variance = squares / divisor * (1 + correlation) / (1 - correlation),
          .neighbours_variance = neighbour_squares / divisor};
}

}  // namespace

StepChange MeasureStepChange(std::span<const double> baseline_ns, std::span<const double> ns) {
  const size_t length =
      std::max<size_t>(std::min(baseline_ns.size(), ns.size()) / kMinStretches, 1);
  const Stretches before = CutIntoStretches(baseline_ns, length);
  const Stretches now = CutIntoStretches(ns, length);
  const double variance =
      before.overall_variance +
      std::max(now.neighbours_variance, before.overall_variance * before.count / now.count);
  const double freedom = std::min(before.kept, now.kept) - 1;
  return {.ns = now.mean_ns,
          .baseline_ns = before.mean_ns,
          .change = now.mean_ns / before.mean_ns - 1,
          .noise = StudentQuantile(freedom) * std::sqrt(variance) / before.mean_ns};
}

}  // namespace planetrace::report
