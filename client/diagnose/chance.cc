#include "client/diagnose/chance.h"

#include <algorithm>
#include <cmath>

namespace planetrace::report {

// This is Chernoff's bound. Each step scores log(among / place). For any power p, the chance of a
// sum S or more is at most the product of the steps' means of exp(p * score), over exp(p * S).
double Chances::Of(std::span<const Placing> placings) {
  ByPower bounds{};
  for (const Placing& placing : placings) {
    const double score = std::log(static_cast<double>(placing.among) / placing.place);
    const ByPower& log_means = LogMeansAmong(placing.among);
    for (size_t i = 0; i < kPowers.size(); ++i) bounds[i] += log_means[i] - kPowers[i] * score;
  }
  return std::exp(std::min(0.0, std::ranges::min(bounds)));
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
