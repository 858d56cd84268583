// The tables of functions that NCCL looks up in a profiler plugin, one for each interface.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "tracer/agent/identity.h"
#include "tracer/agent/libraries.h"
#include "tracer/agent/lifecycle.h"
#include "tracer/agent/system.h"
#include "tracer/nccl/activation_mask.h"
#include "tracer/nccl/communicator.h"
#include "tracer/nccl/operations.h"
#include "tracer/nccl/other_plugins.h"
#include "tracer/nccl/plugin_abi.h"

namespace planetrace::agent {
namespace {

// No function here reports a failure, since NCCL would then drop the plugin for good.
constexpr int kNcclSuccess = 0;

// Keeps the NCCL that holds `mask` loaded, since the agent writes to the mask at every capture.
// Returns its release, like 22809, or 0 if it does not export ncclGetVersion.
int PinNccl(const int* mask) {
  Dl_info owner{};
  if (dladdr(mask, &owner) == 0) return 0;
  void* library = dlopen(owner.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
  int (*get_version)(int*) = nullptr;
  int release = 0;
  if (library != nullptr && FindSymbol(library, "ncclGetVersion", get_version)) {
    get_version(&release);
  }
  return release;
}

// NCCL 2.29.2 to 2.30.7 runs a Broadcast as an AllGatherV, which has no Coll event.
bool HidesBroadcasts(int release) {
  const char* setting = getenv("NCCL_ALLGATHERV_ENABLE");
  return release >= 22902 && release <= 23007 && (setting == nullptr || strcmp(setting, "0") != 0);
}

// NCCL calls `init` for each new communicator, and passes the context to its later events.
int InitCommunicator(int interface, void** context, int* mask_bits, const char* name, uint64_t id,
                     int ranks, int rank) {
  const KeepErrno keep_errno;
  if (interface >= 4) SuggestRank(rank, ranks);
  StartAgent();
  const int release = PinNccl(mask_bits);
  const bool asks_for_ends = AdoptActivationMask(mask_bits, interface);
  *context = malloc(sizeof(Communicator));
  if (*context == nullptr) return kNcclSuccess;
  Communicator& communicator = *static_cast<Communicator*>(*context);
  communicator = {.id = id,
                  .ranks = ranks,
                  .rank = rank,
                  .hides_broadcasts = HidesBroadcasts(release),
                  .asks_for_ends = asks_for_ends,
                  .progress = FollowCommunicator()};
  snprintf(communicator.name, sizeof communicator.name, "%s", name != nullptr ? name : "");
  if (ranks != 1) ++communicators_with_peers;
  return kNcclSuccess;
}

template <int kInterface>
int InitBeforeV4(void** context, int* mask) {
  return InitCommunicator(kInterface, context, mask, nullptr, 0, 0, 0);
}

int InitV4(void** context, int* mask, const char* name, uint64_t id, int /*nodes*/, int ranks,
           int rank, void* /*logger*/) {
  return InitCommunicator(4, context, mask, name, id, ranks, rank);
}

int InitV5(void** context, uint64_t id, int* mask, const char* name, int /*nodes*/, int ranks,
           int rank, void* /*logger*/) {
  return InitCommunicator(5, context, mask, name, id, ranks, rank);
}

template <int kInterface>
int StartNcclEvent(void* context, void** handle, const nccl::EventHead* event) {
  *handle = OnNcclEventStart(kInterface, static_cast<Communicator*>(context), *event);
  return kNcclSuccess;
}

int StopNcclEvent(void* handle) {
  OnNcclEventStop(handle);
  return kNcclSuccess;
}

int IgnoreEventState(void* /*handle*/, int /*state*/, void* /*arguments*/) { return kNcclSuccess; }

int FinalizeCommunicator(void* context) {
  auto* communicator = static_cast<Communicator*>(context);
  if (communicator == nullptr) return kNcclSuccess;
  if (communicator->ranks != 1) --communicators_with_peers;
  if (communicator->progress != nullptr) ReleaseCommunicator(*communicator->progress);
  free(communicator);
  return kNcclSuccess;
}

template <int kInterface, typename Init>
constexpr nccl::Plugin<Init> PluginTable(Init* init) {
  return {.name = "planetrace",
          .init = init,
          .start_event = StartNcclEvent<kInterface>,
          .stop_event = StopNcclEvent,
          .record_state = IgnoreEventState,
          .finalize = FinalizeCommunicator};
}

constinit auto plugin_v2 = PluginTable<2, nccl::InitV2>(InitBeforeV4<2>);
constinit auto plugin_v3 = PluginTable<3, nccl::InitV2>(InitBeforeV4<3>);
constinit auto plugin_v4 = PluginTable<4, nccl::InitV4>(InitV4);
constinit auto plugin_v5 = PluginTable<5, nccl::InitV5>(InitV5);

}  // namespace

// NCCL finds a plugin's table with dlsym, trying the newest interface first. These are indirect
// symbols (ifuncs), whose address a function chooses during that lookup. So NCCL can be handed the
// job's own plugin instead, in whichever interface that has.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define PLANETRACE_EXPORT_PLUGIN(symbol, own_table)                        \
  __attribute__((visibility("hidden"))) void (*Choose_##symbol())() {      \
    return reinterpret_cast<void (*)()>(ChoosePlugin(#symbol, own_table)); \
  }                                                                        \
  __attribute__((visibility("default"), ifunc("Choose_" #symbol))) void symbol();
// NOLINTEND(bugprone-macro-parentheses)

extern "C" {
PLANETRACE_EXPORT_PLUGIN(ncclProfiler_v2, &plugin_v2)
PLANETRACE_EXPORT_PLUGIN(ncclProfiler_v3, &plugin_v3)
PLANETRACE_EXPORT_PLUGIN(ncclProfiler_v4, &plugin_v4)
PLANETRACE_EXPORT_PLUGIN(ncclProfiler_v5, &plugin_v5)
}

}  // namespace planetrace::agent
