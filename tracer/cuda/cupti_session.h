// One capture's use of CUPTI. Only one thread at a time calls these, and none holds a lock.
#pragma once

namespace planetrace::agent {

// On failure it reports the loss and leaves CUPTI as it was.
bool AttachCupti(bool is_inside_cuinit);
// CUPTI's own periodic flush would return full buffers only.
void FlushCupti();
// With `teardown` it also finalizes CUPTI, where that is known to work.
void DetachCupti(bool teardown);

}  // namespace planetrace::agent
