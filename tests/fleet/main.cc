#include <exception>

#include "absl/strings/str_format.h"
#include "tests/fleet/fleet.h"

int main(int argc, char** argv) try {
  namespace fleet = planetrace::fleet;
  const std::variant<fleet::Options, int> parsed = fleet::ParseOptions(argc, argv);
  if (const int* code = std::get_if<int>(&parsed)) return *code;
  const absl::Status failure = fleet::Serve(*std::get_if<fleet::Options>(&parsed));
  absl::FPrintF(stderr, "simulated_fleet: %s\n", failure.message());
  return 1;
} catch (const std::exception& error) {
  // CLI11 throws if an option is declared wrongly.
  absl::FPrintF(stderr, "simulated_fleet: %s\n", error.what());
  return 1;
}
