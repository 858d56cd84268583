#pragma once

#include <cstdlib>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace planetrace {

// For a command that decodes chunk after chunk. glibc would hand each one's memory back to the
// kernel, which must then map and clear it again for the next.
inline void ReuseFreedMemory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 8 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
#endif
}

}  // namespace planetrace
