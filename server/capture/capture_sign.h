#pragma once

#include <filesystem>

#include "absl/synchronization/mutex.h"

namespace planetrace {

// The file that tells a starting process to wait and join a capture: see kCaptureSignName in
// tracer/abi/messages.h. It is there for as long as any capture has raised it and not lowered it.
class CaptureSign {
 public:
  explicit CaptureSign(const std::filesystem::path& runtime_dir);

  void Raise();
  // Due every second while it is raised.
  void Renew() const;
  void Lower();

 private:
  const std::filesystem::path path_;
  absl::Mutex mutex_;
  int holders_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace planetrace
