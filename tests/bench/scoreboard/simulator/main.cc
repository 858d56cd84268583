// Writes the session of the simulated job with that seed, and prints the truth about it as JSON.
// A job of more than MOST_RANKS ranks is passed over, and nothing is printed.
// Usage: simulated_job SEED MOST_RANKS FOLDER
#include <cstdio>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "tests/bench/scoreboard/simulator/capture.h"
#include "tests/bench/scoreboard/simulator/labels.h"
#include "tests/bench/scoreboard/simulator/training.h"

int main(int argc, char** argv) {
  namespace simulator = planetrace::simulator;
  int64_t seed = 0;
  int most_ranks = 0;
  if (argc != 4 || !absl::SimpleAtoi(argv[1], &seed) || !absl::SimpleAtoi(argv[2], &most_ranks)) {
    fputs("usage: simulated_job SEED MOST_RANKS FOLDER\n", stderr);
    return 2;
  }
  simulator::Plan plan = simulator::DrawPlan(seed);
  if (plan.ranks > most_ranks) return 0;
  const std::string labels = simulator::SizeAndLabelFaults(plan);
  const absl::Status status = simulator::WriteSession(plan, simulator::Simulate(plan), argv[3]);
  if (!status.ok()) {
    absl::FPrintF(stderr, "%s\n", status.ToString());
    return 1;
  }
  absl::PrintF("{\"size\": %d, \"layout\": \"%s\", \"labels\": %s}\n", plan.ranks, plan.Describe(),
               labels);
  return 0;
}
