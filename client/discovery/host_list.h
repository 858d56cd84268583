// Lists of hosts as people and schedulers write them.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace planetrace {

inline constexpr size_t kMaxHosts = 65536;

// "HOST:PORT" addresses in the order given, each once.
class HostList {
 public:
  explicit HostList(int default_port) : default_port_(default_port) {}

  // Addresses between commas or spaces, with Slurm's ranges: "gpu[01-16,20]:7431,[::1]".
  absl::Status Add(absl::string_view text);

  // A hosts file: such lists, with comments and the extras of MPI's, PBS's and pdsh's files.
  absl::Status AddFile(absl::string_view content, const std::string& file_name);

  std::vector<std::string> Unique() const;

 private:
  absl::Status AddPattern(const std::string& done, absl::string_view rest);
  absl::Status AddFileLine(absl::string_view line);

  int default_port_;
  std::vector<std::string> addresses_;
};

}  // namespace planetrace
