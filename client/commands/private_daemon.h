#pragma once

#include <sys/types.h>

#include <filesystem>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "proto/base/child_process.h"
#include "proto/base/file.h"

namespace planetrace {

// A planetraced that nobody else knows of. It ends with this object, or when this process dies.
class PrivateDaemon {
 public:
  // Returns once it answers.
  static absl::StatusOr<std::unique_ptr<PrivateDaemon>> Start();
  ~PrivateDaemon();

  const std::filesystem::path& runtime_dir() const { return runtime_->path(); }
  pid_t pid() const { return process_->pid(); }

 private:
  PrivateDaemon() = default;
  absl::Status Spawn();
  absl::Status AwaitSocket();

  std::optional<TemporaryFolder> runtime_;
  std::optional<TemporaryFolder> spool_;
  UniqueFd input_;  // The other end of its standard input. It exits cleanly when this closes.
  std::optional<ChildProcess> process_;
};

}  // namespace planetrace
