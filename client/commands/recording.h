// What `capture`, `record` and `fetch` have in common.
#pragma once

#include <string>

#include "client/capture/cluster_plan.h"
#include "client/commands/command.h"
#include "client/session/manifest.h"

namespace planetrace {

struct RecordingFlags {
  std::string output;
  std::string logdir;
  int level = 0;
  bool no_gpu = false;
  bool no_nccl = false;
  bool no_samples = false;
  bool no_steps = false;
  bool cupti_teardown = false;
  bool python = false;
  bool torch = false;
  bool torch_shapes = false;
  bool no_counters = false;
  bool arguments = false;
  uint64_t buffer_bytes = 0;

  void AddTo(Command& command);
  v1::CaptureOptions Options() const;
  // Without -o, the folder is named after the time.
  absl::StatusOr<SessionFolder> CreateFolder() const;
};

void AddLogdirOption(Command& command, std::string& logdir);

// Prints how each host and process fared, fills the logdir if one is named, says how to open the
// result, and returns the exit code.
int ConcludeSession(const v1::Manifest& manifest, const std::string& folder,
                    const std::string& logdir);

}  // namespace planetrace
