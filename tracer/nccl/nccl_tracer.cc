#include "tracer/nccl/nccl_tracer.h"

#include <cstdio>
#include <cstdlib>

#include "tracer/agent/events.h"
#include "tracer/agent/identity.h"
#include "tracer/agent/libraries.h"
#include "tracer/agent/lifecycle.h"
#include "tracer/agent/system.h"
#include "tracer/nccl/operations.h"
#include "tracer/nccl/other_plugins.h"
#include "tracer/nccl/plugin_abi.h"

namespace planetrace::agent {
namespace {

// One for each copy of NCCL in the process. The library must stay loaded while its mask is here.
struct Mask {
  std::atomic<int*> bits;
  std::atomic<int> wanted;
};
Mask masks[4];
std::atomic<bool> masks_are_on;

// A communicator may be made while a capture starts or stops. Whoever finds that the setting
// changed under it writes again, so the last write is always of the newest setting.
void WriteMasks() {
  bool on = false;
  do {
    on = masks_are_on;
    for (const Mask& mask : masks) {
      if (int* bits = mask.bits) std::atomic_ref(*bits).store(on ? mask.wanted.load() : 0);
    }
  } while (on != masks_are_on);
}

// Keeps the NCCL that owns `mask` loaded. Returns its version, like 22809, or 0 if it hides that.
int PinNccl(const int* mask) {
  Dl_info owner{};
  void* library = dladdr(mask, &owner) != 0
                      ? dlopen(owner.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE)
                      : nullptr;
  int (*get_version)(int*) = nullptr;
  int version = 0;
  if (library != nullptr && FindSymbol(library, "ncclGetVersion", get_version))
    get_version(&version);
  return version;
}

// From 2.29.2 to 2.30.7 a Broadcast takes the path of an AllGatherV, which forgets the profiler.
bool HidesBroadcasts(int version) {
  const char* takes_that_path = getenv("NCCL_ALLGATHERV_ENABLE");
  return version >= 22902 && version <= 23007 &&
         (takes_that_path == nullptr || strcmp(takes_that_path, "0") != 0);
}

void AdoptMask(int* bits, int wanted) {
  for (Mask& mask : masks) {
    int* held = nullptr;
    if (!mask.bits.compare_exchange_strong(held, bits) && held != bits) continue;
    mask.wanted = wanted;
    return WriteMasks();
  }
  *bits = 0;
}

int Initialize(void** context, int* mask, int wanted, const char* name, uint64_t id, int ranks,
               int rank) {
  const KeepErrno keep_errno;
  StartAgent();
  const int version = PinNccl(mask);
  auto* communicator = static_cast<Communicator*>(calloc(1, sizeof(Communicator)));
  if (communicator != nullptr) {
    communicator->id = id;
    communicator->ranks = ranks;
    communicator->rank = rank;
    communicator->hides_broadcasts = HidesBroadcasts(version);
    snprintf(communicator->name, sizeof communicator->name, "%s", name != nullptr ? name : "");
  }
  *context = communicator;
  AdoptMask(mask, wanted);
  return 0;
}

constexpr int kOperations = nccl::kGroup | nccl::kCollective | nccl::kPointToPoint;

int InitializeV2(void** context, int* mask) {
  return Initialize(context, mask, kOperations, nullptr, 0, 0, 0);
}

int InitializeV4(void** context, int* mask, const char* name, uint64_t id, int /*nodes*/, int ranks,
                 int rank, void* /*logger*/) {
  SuggestRank(rank, ranks);
  return Initialize(context, mask, kOperations, name, id, ranks, rank);
}

int InitializeV5(void** context, uint64_t id, int* mask, const char* name, int /*nodes*/, int ranks,
                 int rank, void* /*logger*/) {
  constexpr int kCalls =
      nccl::kGroupApi | nccl::kCollectiveApi | nccl::kPointToPointApi | nccl::kKernelLaunch;
  SuggestRank(rank, ranks);
  return Initialize(context, mask, kOperations | kCalls, name, id, ranks, rank);
}

template <int kVersion>
int StartNcclEvent(void* context, void** handle, const nccl::EventHead* event) {
  *handle = OnNcclEventStart(kVersion, static_cast<Communicator*>(context), *event);
  return 0;
}

template <int kVersion, typename Init>
constexpr nccl::Plugin<Init> PluginOf(Init* init) {
  return {"planetrace",
          init,
          StartNcclEvent<kVersion>,
          [](void* handle) {
            OnNcclEventStop(handle);
            return 0;
          },
          [](void* /*handle*/, int /*state*/, void* /*arguments*/) { return 0; },
          [](void* context) {
            free(context);
            return 0;
          }};
}

constexpr char kUnmatchedCollectives[] =
    "NCCL has not loaded planetrace as its profiler plugin, so collectives have no communicator "
    "or sequence number. That takes NCCL 2.24, a communicator, and no other NCCL_PROFILER_PLUGIN";

constexpr char kOtherPluginComesFirst[] =
    "the job has a profiler plugin of its own, and NCCL takes only one, so collectives have no "
    "communicator or sequence number. PLANETRACE_NCCL_PLUGIN=1 in the job puts planetrace's first";

bool NcclRunsWithoutPlugin() {
  Path path;
  return masks[0].bits == nullptr && FindLoadedLibrary("libnccl.so", path) > 0;
}

void SwitchMasks(bool on) {
  masks_are_on = on;
  WriteMasks();
}

void InspectNccl(Findings& findings) {
  if (masks[0].bits != nullptr) findings.Add(abi::field::kInfo, "NCCL: the plugin is loaded");
  if (GaveWayToOtherPlugin()) {
    findings.Add(abi::field::kInfo, "NCCL: %s", kOtherPluginComesFirst);
  } else if (NcclRunsWithoutPlugin()) {
    findings.Add(abi::field::kInfo, "NCCL: %s", kUnmatchedCollectives);
  }
}

void PrepareNccl() {
  SwitchMasks(true);
  if (GaveWayToOtherPlugin()) Remark("%s", kOtherPluginComesFirst);
}

constinit auto plugin_v2 = PluginOf<2>(InitializeV2);
constinit auto plugin_v3 = PluginOf<3>(InitializeV2);
constinit auto plugin_v4 = PluginOf<4>(InitializeV4);
constinit auto plugin_v5 = PluginOf<5>(InitializeV5);

}  // namespace

constinit const Tracer kNcclTracer = {
    .name = "NCCL",
    .wanted = [](const abi::Message& options) { return options.Number(abi::field::kGpu) != 0; },
    .prepare = PrepareNccl,
    .stop = [] { SwitchMasks(false); },
    .inspect = InspectNccl,
    .after_fork = [] { SwitchMasks(false); }};

// NCCL finds a plugin's table with dlsym, trying the newest interface first. These are indirect
// symbols, whose address is chosen at that moment, so NCCL can be handed the job's own plugin in
// whichever interface that has.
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
