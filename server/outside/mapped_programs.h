// The program and libraries that a process has loaded, from /proc/PID/maps.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace planetrace {

struct MappedProgram {
  uintptr_t address = 0;  // Of the file's first byte.
  std::string path;       // As the process sees it, and with " (deleted)" if it was.

  absl::string_view name() const { return absl::string_view(path).substr(path.rfind('/') + 1); }
};

// The files that are mapped from their first byte on, and have a part that is executable.
std::vector<MappedProgram> ParseMappedPrograms(absl::string_view maps);
// `folder` is like /proc/41. Empty if this thread may not read it.
std::vector<MappedProgram> ReadMappedPrograms(const std::filesystem::path& folder);

struct ProgramTraits {
  bool is_python = false;
  bool uses_cuda = false;
  bool has_agent_library = false;
};
// Where the libraries cannot be read, only the process's name tells.
ProgramTraits ReadProgramTraits(const std::filesystem::path& folder);
// Far cheaper, but blind to an interpreter that is embedded in another program.
bool IsNamedPython(const std::filesystem::path& folder);

}  // namespace planetrace
