#include "server/outside/mapped_programs.h"

#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "proto/base/file.h"

namespace planetrace {

std::vector<MappedProgram> ParseMappedPrograms(absl::string_view maps) {
  enum Column { kRange, kPermissions, kOffset, kDevice, kInode, kPath, kColumns };
  std::vector<MappedProgram> programs;
  MappedProgram latest;  // Until a part of it turns out to be executable.
  for (const absl::string_view line : absl::StrSplit(maps, '\n')) {
    const std::vector<absl::string_view> cells = absl::StrSplit(line, absl::MaxSplits(' ', kPath));
    if (cells.size() != kColumns) continue;
    const absl::string_view path = absl::StripLeadingAsciiWhitespace(cells[kPath]);
    if (!absl::StartsWith(path, "/")) continue;
    if (cells[kOffset].find_first_not_of('0') == absl::string_view::npos) {
      latest = {.path = std::string(path)};
      std::from_chars(cells[kRange].begin(), cells[kRange].end(), latest.address, 16);
    }
    if (path == latest.path && absl::StrContains(cells[kPermissions], 'x')) {
      programs.push_back(std::exchange(latest, {}));
    }
  }
  return programs;
}

std::vector<MappedProgram> ReadMappedPrograms(const std::filesystem::path& folder) {
  return ParseMappedPrograms(ReadFile(folder / "maps", 64 << 20).value_or(""));
}

ProgramTraits ReadProgramTraits(const std::filesystem::path& folder) {
  ProgramTraits traits{.is_python = IsNamedPython(folder)};
  for (const MappedProgram& program : ReadMappedPrograms(folder)) {
    traits.is_python |= absl::StartsWith(program.name(), "libpython");
    traits.uses_cuda |= absl::StartsWith(program.name(), "libcuda.so");
    traits.has_agent_library |= absl::StartsWith(program.name(), "libplanetrace.so");
  }
  return traits;
}

bool IsNamedPython(const std::filesystem::path& folder) {
  std::error_code error;
  const std::filesystem::path program = std::filesystem::read_symlink(folder / "exe", error);
  return absl::StartsWith(
      error ? ReadFile(folder / "comm", 256).value_or("") : program.filename().string(), "python");
}

}  // namespace planetrace
