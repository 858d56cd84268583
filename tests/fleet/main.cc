#include "absl/strings/str_format.h"
#include "tests/fleet/fleet.h"

int main(int argc, char** argv) {
  namespace fleet = planetrace::fleet;
  const std::variant<fleet::Options, int> parsed = fleet::ParseOptions(argc, argv);
  if (const int* code = std::get_if<int>(&parsed)) return *code;
  const absl::Status failure = fleet::Serve(*std::get_if<fleet::Options>(&parsed));
  absl::FPrintF(stderr, "simulated_fleet: %s\n", failure.message());
  return 1;
}
