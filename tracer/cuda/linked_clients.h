// The job's own clients of CUPTI that are linked against it, as PyTorch's profiler is.
//
// Such a client may trace without subscribing, and CUPTI then lets it and the agent overwrite each
// other's buffers and kinds. So the agent defines the few functions with which a client starts. The
// loader sends the client's calls there, and they go on to CUPTI unchanged, once a running capture
// has got out of the way. A client that uses dlsym, as XLA does, is not seen.
#pragma once

#include <cupti.h>

namespace planetrace::agent {

// Whether a client with this kind enabled is in the middle of a trace.
bool IsTracingKind(CUpti_ActivityKind kind);

bool SawLinkedClient();
bool LinkedClientIsTracing();

struct BufferCallbacks {
  CUpti_BuffersCallbackRequestFunc request;
  CUpti_BuffersCallbackCompleteFunc complete;
};
// Null if no client has registered any.
BufferCallbacks LinkedClientCallbacks();

}  // namespace planetrace::agent
