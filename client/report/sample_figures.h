// What samples say of each node of the code tree, beyond how long it took.
#pragma once

#include <array>
#include <vector>

#include "proto/scan/profile.h"

namespace planetrace::report {

// Nanoseconds by line number or by NameId. It keeps a few, and drops the least when there are more.
class TimeShares {
 public:
  using Share = std::pair<int64_t, double>;

  void Add(int64_t key, double ns);
  void operator+=(const TimeShares& other) {
    for (const auto& [key, ns] : other.shares_) Add(key, ns);
  }
  std::vector<Share> LongestFirst() const;

 private:
  std::vector<Share> shares_;
};

struct SampleFigures {
  // These are of the node and all below it. Samples that were taken during timed calls count too,
  // except in `untimed_ns`.
  double untimed_ns = 0;
  double samples = 0;
  std::array<double, 4> activity_ns{};  // By ThreadActivity.
  TimeShares system_calls;
  TimeShares gil_holders;

  // These are of the node's own frame.
  TimeShares lines;
  // The native functions that a timed call spent its self time in. They get no nodes of their own,
  // since their time would count twice.
  TimeShares native;

  // Adds what a callee passes on to its caller.
  void operator+=(const SampleFigures& callee);
};

// By node. Empty if the profile has no samples.
std::vector<SampleFigures> SampleFiguresOf(const Profile& profile);

// Whether a timed call of this name is of a C function.
bool IsBuiltIn(absl::string_view name);

}  // namespace planetrace::report
