// A file that takes another's place must not let in anyone whom that one kept out.
#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "proto/base/file.h"

namespace planetrace {

// Gives `draft`, which was created with mode 0600, the owner, group, mode and ACL of `original`.
// Where this user cannot do all of that, the draft ends up more private and never less.
absl::Status CopyProtection(const std::filesystem::path& original, const File& draft);

}  // namespace planetrace
