// A terminal after Ctrl-S, or a pipe that nobody reads, blocks whoever writes to it. That must not
// be the thread that downloads a capture and renews its leases.
#pragma once

#include <thread>

#include "absl/strings/string_view.h"

namespace planetrace {

// While this lives, WriteStderr leaves the writing to another thread. There is one at a time.
class QueuedStderr {
 public:
  QueuedStderr();
  QueuedStderr(const QueuedStderr&) = delete;
  // Returns when all has been written.
  ~QueuedStderr();

 private:
  std::thread writer_;
};

void WriteStderr(absl::string_view text);

// Whether earlier text still waits. Nothing limits the queue, so what is drawn again and again
// must be left out then.
bool IsStderrBehind();

}  // namespace planetrace
