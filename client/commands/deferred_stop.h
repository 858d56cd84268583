// A look at the past or at stacks leaves nothing for `fetch`. If Ctrl-C ended the command at once,
// the daemons would keep its captures until they expire. So the signal waits until they are
// released.
#pragma once

#include "absl/status/status.h"

namespace planetrace {

// While any of these lives, the first SIGINT, SIGTERM or SIGHUP is only noted. It takes effect when
// the last is destroyed. A second signal takes effect at once. They are for the main thread.
class DeferredStop {
 public:
  DeferredStop();
  DeferredStop(const DeferredStop&) = delete;
  DeferredStop& operator=(const DeferredStop&) = delete;
  ~DeferredStop();

  // CANCELLED while a signal waits. Work that sees this should return.
  static absl::Status Check();
};

}  // namespace planetrace
