// Tells a capture about --nccl-ends when nothing in it shows when its collectives ended: NCCL was
// not asked, and the capture has no kernels from CUPTI either.
#pragma once

#include <cstdint>

namespace planetrace::agent {

// On any thread, for each collective that is recorded in a job that does not ask for ends.
void OnCollectiveWithoutEnd();

// On the tracer's thread. It covers the collectives since the last call. A capture that does not
// want CUPTI is known by `no_cupti_option` among its options.
void ExplainMissingEnds(uint32_t no_cupti_option);

}  // namespace planetrace::agent
