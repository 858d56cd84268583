#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace planetrace {

struct FoundProfiles {
  // For each host, its file and then the parts that continue it.
  std::vector<std::vector<std::filesystem::path>> hosts;
  std::vector<std::string> notes;  // What was passed over.
};

// The XSpaces, JSON files, databases, folded stacks and flight-recorder dumps under a folder, of
// the newest run where a logdir has several. JSON that only retells other files is left out. Fails
// if there are none.
absl::StatusOr<FoundProfiles> FindProfiles(const std::filesystem::path& folder);

}  // namespace planetrace
