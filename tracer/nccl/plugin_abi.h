// The parts of NCCL's profiler interface that the plugin reads. NCCL installs no header for it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace planetrace::agent::nccl {

// Event types, and the bits of the activation mask.
inline constexpr int kGroup = 1 << 0;
inline constexpr int kCollective = 1 << 1;
inline constexpr int kPointToPoint = 1 << 2;
inline constexpr int kKernelChannel = 1 << 6;  // Asking for it turns on all but kKernelLaunch.
inline constexpr int kGroupApi = 1 << 8;       // These four are new in v5.
inline constexpr int kCollectiveApi = 1 << 9;
inline constexpr int kPointToPointApi = 1 << 10;
inline constexpr int kKernelLaunch = 1 << 11;

// An event's descriptor is this head, followed by the fields of its type.
struct EventHead {
  uint64_t type;  // Before v5 only its low byte is set.
  void* parent;
  int rank;
};

// Follows the head in v2 and v3, whose `init` is not told the communicator.
struct CommunicatorFields {
  const char* name;
  uint64_t id;
};

struct CollectiveFields {
  uint64_t sequence;
  const char* function;
  const void* source;
  void* target;
  size_t count;
  int root;
  const char* data_type;
  uint8_t channels;  // From v4 on. It is 0 for CollNet and for symmetric-memory kernels.
};

struct PointToPointFields {
  const char* function;
  void* buffer;
  const char* data_type;
  size_t count;
  int peer;
};

// The call of a collective, and of a send or receive, from v5 on.
struct CollectiveCallFields {
  const char* function;
  size_t count;
  const char* data_type;
  int root;
  void* stream;
  bool is_in_graph;
};

struct PointToPointCallFields {
  const char* function;
  size_t count;
  const char* data_type;
  void* stream;
  bool is_in_graph;
};

// The symbol ncclProfiler_vN. Every function returns 0 for success.
template <typename Init>
struct Plugin {
  const char* name;
  Init* init;
  int (*start_event)(void* context, void** handle, const EventHead* event);
  int (*stop_event)(void* handle);
  int (*record_state)(void* handle, int state, void* arguments);
  int (*finalize)(void* context);
};

using InitV2 = int(void** context, int* mask);
using InitV4 = int(void** context, int* mask, const char* name, uint64_t id, int nodes, int ranks,
                   int rank, void* logger);
using InitV5 = int(void** context, uint64_t id, int* mask, const char* name, int nodes, int ranks,
                   int rank, void* logger);

}  // namespace planetrace::agent::nccl
