// One use of CUPTI, from the first capture that wants it until the last has stopped. Only one
// thread at a time calls these functions, and it holds no lock while it does.
#pragma once

#include <cstdint>

namespace planetrace::agent {

// A forced record never gets its end, so running work is first given this long to finish.
inline constexpr int64_t kGraceBeforeForcingMs = 500;

// On failure it reports the loss and leaves CUPTI as it was.
bool AttachCupti(bool is_inside_cuinit);
// Has CUPTI return the buffers in which all work has finished, full or not. Its own periodic flush
// would return only full ones. False if CUPTI failed, which has then been reported.
bool FlushCupti();
// Gets back the buffers that are out now, and stays attached. It acts on every subscriber's
// buffers. False if some did not come back.
bool ForceBuffersOut();
// Forces out the remaining buffers. With `teardown` it also finalizes CUPTI, where that is known to
// work.
void DetachCupti(bool teardown);

}  // namespace planetrace::agent
