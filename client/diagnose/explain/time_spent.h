// Adds up the samples on both sides of a comparison, by stack and by state.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "absl/container/btree_map.h"
#include "client/diagnose/explain/comparison.h"
#include "client/diagnose/explain/stack_traits.h"

namespace planetrace::report::explain {

// Sampled time by state.
struct StateTimes {
  std::array<double, kStates> ns = {};
  // Of the estimates of work_ns(), and of the waits for a core or the GIL, in ns squared.
  double work_variance = 0;
  double wait_variance = 0;

  double operator[](State state) const { return ns[static_cast<size_t>(state)]; }
  double& operator[](State state) { return ns[static_cast<size_t>(state)]; }
  double work_ns() const;
  double all_ns() const;
  void Add(const StateTimes& other, double scale = 1);
};

// Each time is the median of its kind.
StateTimes MedianOf(const std::vector<StateTimes>& all);

// The same figures for what is to be explained, and for what is usual.
struct Difference {
  StateTimes own;
  StateTimes usual;

  double Excess(State state) const { return own[state] - usual[state]; }
  // What may be a wait counts as work on the usual side only, so that it never makes an excess.
  double usual_work_ns() const { return usual.work_ns() + usual[State::kMaybeAwaiting]; }
  double work_excess_ns() const { return own.work_ns() - usual_work_ns(); }
  // Whether the excess is more than the samples' noise.
  bool WorksLonger() const;
  bool WaitsLonger(State state) const;
};

struct TimeSpent {
  absl::btree_map<StackId, StateTimes> stacks;
  StateTimes total;
  // From the steps' parts, or from stacks if they show more.
  double loading_ns = 0;
  double gc_ns = 0;
  double compile_ns = 0;
  // The time that each stack was blocked in each system call.
  absl::btree_map<std::pair<StackId, NameId>, double> system_calls;
  absl::btree_map<std::pair<StackId, std::string>, double> thread_names;  // Not of the drivers.
};

enum class Threads {
  kDrivers,     // Those that drive the job.
  kHelpers,     // The process's others.
  kWorkers,     // Those of the rank's other processes.
  kGilHolders,  // Whichever holds the GIL, while a driver waits for it.
};

struct Contrast {
  TimeSpent own;
  std::vector<TimeSpent> usual;

  bool has_samples() const;  // On both sides.
  Difference total() const;
  double UsualNs(double TimeSpent::*part) const;
};

Contrast Measure(StackTraits& traits, const Comparison& comparison, Threads threads);

// The rows that overlap `window`.
std::span<const SampleRow> RowsIn(const ThreadTimeline& thread, const Interval& window);

}  // namespace planetrace::report::explain
