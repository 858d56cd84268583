#include "client/diagnose/slow_job/chance.h"

#include <algorithm>
#include <cmath>

namespace planetrace::report {
namespace {

// Of being this often among the slowest `share`. When a third of the ranks are slow, the least slow
// of them never comes first, but is always among that third.
double ChanceOfBeingAmong(double share, std::span<const Placing> placings) {
  const auto steps = static_cast<double>(placings.size());
  const auto hits = static_cast<double>(std::ranges::count_if(
      placings, [&](const Placing& placing) { return placing.place <= share * placing.among; }));
  if (hits <= share * steps) return 1;
  const auto term = [&](double count, double expected) {
    return count > 0 ? count * std::log(count / (expected * steps)) : 0;
  };
  return std::exp(-term(hits, share) - term(steps - hits, 1 - share));
}

}  // namespace

// This is Chernoff's bound. Each step scores log(among / place). For any power p, the chance of a
// sum S or more is at most the product of the steps' means of exp(p * score), over exp(p * S).
double Chances::Of(std::span<const Placing> placings) {
  ByPower bounds{};
  for (const Placing& placing : placings) {
    const double score = std::log(static_cast<double>(placing.among) / placing.place);
    const ByPower& log_means = LogMeansAmong(placing.among);
    for (size_t i = 0; i < kPowers.size(); ++i) bounds[i] += log_means[i] - kPowers[i] * score;
  }
  double chance = std::exp(std::min(0.0, std::ranges::min(bounds)));
  constexpr std::array kShares = {0.25, 0.375, 0.5};
  for (const double share : kShares)
    chance = std::min(chance, kShares.size() * ChanceOfBeingAmong(share, placings));
  return chance;
}

const Chances::ByPower& Chances::LogMeansAmong(int among) {
  const auto [entry, is_new] = log_means_.try_emplace(among);
  for (size_t i = 0; is_new && i < kPowers.size(); ++i) {
    double sum = 0;
    for (int place = 1; place <= among; ++place)
      sum += std::pow(static_cast<double>(among) / place, kPowers[i]);
    entry->second[i] = std::log(sum / among);
  }
  return entry->second;
}

}  // namespace planetrace::report
