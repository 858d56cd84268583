// Rewrites an object of a trace that is not valid JSON as one that is.
//
// PyTorch and Kineto print their JSON with format strings, and have been known to write:
//
//   "name": "{"k": "v"}(1): <module>"      quotes that are not escaped
//   "name": "torch\cuda\streams.py(8): f"  Windows paths
//   "blocks per SM": 2,500000              a decimal comma, under some locales
//   "Process Group Description": ,         no value at all
//   "memory bandwidth (GB/s)": inf         bare words, also -nan and N/A
//
// These lose nothing. Any other value that does not parse is left out.
#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace planetrace {

// From the least to the worst.
enum class JsonLoss {
  kNothing,
  kArguments,  // One or more of them.
  kEvent,      // Its name, time or place cannot be trusted.
};

struct RepairedJson {
  std::string json;  // The members that could be read.
  JsonLoss loss = JsonLoss::kNothing;
};

// `text` starts with a brace, and ends where the next event begins.
RepairedJson RepairEvent(absl::string_view text);

// The same for an object with any keys, such as "distributedInfo".
RepairedJson RepairJsonObject(absl::string_view text);

}  // namespace planetrace
