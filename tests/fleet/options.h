// The command line of `simulated_fleet`. Hosts are numbered from 1, as their names are.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <variant>

#include "absl/time/time.h"
#include "tests/bench/scoreboard/simulator/plan.h"

namespace planetrace::fleet {

struct Options {
  // The job.
  std::optional<int> hosts;
  int64_t seed = 1;
  bool is_drawn = false;
  std::optional<simulator::FaultType> fault;
  std::optional<int> rank;
  std::optional<double> fault_size;
  bool uses_gloo = false;
  int layers = 2;
  absl::Duration step = absl::Seconds(1);
  absl::Duration history = absl::Minutes(5);
  absl::Duration future = absl::Seconds(30);
  std::set<int> without_history;

  // The machines and the network.
  int port = 0;
  bool has_peer_clocks = false;
  bool relays = false;
  absl::Duration skew;
  double drift_ppm = 0;
  absl::Duration delay;
  std::set<int> delayed;  // Empty: all.
  std::set<int> refusing;
  std::set<int> silent;
  std::set<int> dying;
  std::set<int> freezing;
};

// Or else the exit code, after the help or an error has been printed.
std::variant<Options, int> ParseOptions(int argc, char** argv);

}  // namespace planetrace::fleet
