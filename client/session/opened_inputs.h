// Remembers which profiles this process has read, so that an export never overwrites its own input.
#pragma once

#include <filesystem>

namespace planetrace {

void RememberOpenedInput(const std::filesystem::path& path);

// Whether this process has read that file as a profile, under whatever name.
bool WasOpenedAsInput(const std::filesystem::path& path);

}  // namespace planetrace
