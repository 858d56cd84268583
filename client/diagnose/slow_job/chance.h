// How likely it is that noise alone puts a rank among the slowest as often as it was.
#pragma once

#include <array>
#include <map>
#include <span>

namespace planetrace::report {

// A rank's place among its peers in one step. The one that worked longest is first.
struct Placing {
  int place = 1;
  int among = 1;
};

// It assumes only that in each step any order is equally likely, so it holds for any kind of noise.
class Chances {
 public:
  // An upper bound on the chance of placings this high.
  double Of(std::span<const Placing> placings);

 private:
  static constexpr std::array kPowers = {0.06, 0.12, 0.25, 0.5, 0.75, 1.0,
                                         1.5,  2.5,  4.0,  8.0, 16.0};
  using ByPower = std::array<double, kPowers.size()>;

  const ByPower& LogMeansAmong(int among);

  std::map<int, ByPower> log_means_;
};

}  // namespace planetrace::report
