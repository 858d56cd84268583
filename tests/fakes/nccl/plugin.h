// Loads a profiler plugin as NCCL does, and speaks whichever of interfaces v2 to v5 it has.

#ifndef TESTS_FAKES_NCCL_PLUGIN_H_
#define TESTS_FAKES_NCCL_PLUGIN_H_

#include <cstdint>
#include <string>

#include "tests/fakes/nccl/nccl.h"

namespace fakes::nccl {

// Bits of the activation mask, and the types of events.
enum EventType : int {
  kGroup = 1 << 0,
  kCollective = 1 << 1,
  kPointToPoint = 1 << 2,
  kProxyOp = 1 << 3,
  kProxyStep = 1 << 4,
  kKernelChannel = 1 << 6,
  kNetPlugin = 1 << 7,
  kGroupApi = 1 << 8,
  kCollectiveApi = 1 << 9,
  kPointToPointApi = 1 << 10,
  kKernelLaunch = 1 << 11,
};

enum EventState : int { kKernelChannelStop = 22, kGroupStartApiStop = 23, kGroupEndApiStart = 24 };

inline constexpr int kChannels = 4;
inline constexpr int kWarps = 17;

struct Identity {
  std::string name;
  uint64_t id = 0;
  int rank = 0;
  int ranks = 0;
  void* context = nullptr;  // The plugin's.
};

struct Event {
  EventType type = kGroup;
  const Operation* operation = nullptr;
  void* parent = nullptr;  // In v5.
  void* group = nullptr;
  uint64_t sequence = 0;
  int group_depth = 0;
  int channel = 0;
};

// The NCCL release being played, like 22809, and the newest interface of its that is played.
int Release();
int Version();

// Each communicator holds a reference, and the last one to go unloads the plugin.
void AttachPlugin(Identity& communicator);
void DetachPlugin(Identity& communicator);

bool HasPlugin();

// Returns the plugin's handle. The other two ignore a null handle.
void* StartEvent(const Identity& communicator, const Event& event);
void StopEvent(void* handle);
void RecordState(void* handle, EventState state);

}  // namespace fakes::nccl

#endif  // TESTS_FAKES_NCCL_PLUGIN_H_
