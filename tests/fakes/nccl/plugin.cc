#include "tests/fakes/nccl/plugin.h"

#include <dlfcn.h>
#include <strings.h>

#include <array>
#include <atomic>
#include <cstring>
#include <mutex>

#include "tests/fakes/knobs.h"

namespace fakes::nccl {
namespace {

using Logger = void (*)(int, uint64_t, const char*, int, const char*, ...);
using InitV2 = int (*)(void** context, int* mask);
using InitV4 = int (*)(void** context, int* mask, const char* name, uint64_t id, int nodes,
                       int ranks, int rank, Logger logger);
using InitV5 = int (*)(void** context, uint64_t id, int* mask, const char* name, int nodes,
                       int ranks, int rank, Logger logger);

// The symbol ncclProfiler_vN. Only the type of `init` differs between versions.
struct Table {
  const char* name;
  void* init;
  int (*start_event)(void* context, void** handle, void* descriptor);
  int (*stop_event)(void* handle);
  int (*record_state)(void* handle, int state, void* arguments);
  int (*finalize)(void* context);
};

// Lays out fields as a C struct would. The rest is garbage, which NCCL's adapters also leave.
class Descriptor {
 public:
  Descriptor() { bytes_.fill(0xa5); }

  template <typename... Fields>
  void Put(Fields... fields) {
    (PutOne(fields), ...);
  }
  void StartUnion() { size_ = (size_ + 7) / 8 * 8; }
  void* data() { return bytes_.data(); }

 private:
  template <typename Field>
  void PutOne(Field field) {
    size_ = (size_ + alignof(Field) - 1) / alignof(Field) * alignof(Field);
    constexpr size_t kSize =
        sizeof(Field);  // NOLINT(bugprone-sizeof-expression): some are pointers.
    std::memcpy(bytes_.data() + size_, &field, kSize);
    size_ += kSize;
  }

  alignas(8) std::array<uint8_t, 160> bytes_;
  size_t size_ = 0;
};

std::mutex load_mutex;
int references = 0;
bool load_failed = false;
void* library = nullptr;
std::atomic<const Table*> table = nullptr;
int plugin_version = 0;
int activation_mask = 0;

void DiscardLog(int /*level*/, uint64_t /*flags*/, const char* /*file*/, int /*line*/,
                const char* /*format*/, ...) {}

void* OpenLibrary() {
  const std::string name = TextKnob("NCCL_PROFILER_PLUGIN", "libnccl-profiler.so");
  if (strcasecmp(name.c_str(), "none") == 0) return nullptr;
  // 2.27.3 takes nothing else as it is given.
  if (Version() != 4 || (name.starts_with("lib") && name.ends_with(".so"))) {
    if (void* opened = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) return opened;
  }
  return dlopen(("libnccl-profiler-" + name + ".so").c_str(), RTLD_NOW | RTLD_LOCAL);
}

void Load() {
  const std::string network = TextKnob("NCCL_NET_PLUGIN", "libnccl-net.so");
  void* network_plugin = dlopen(network.c_str(), RTLD_NOW | RTLD_LOCAL);
  library = OpenLibrary();
  if (library == nullptr) library = network_plugin;
  for (int version = Version(); library != nullptr && version >= 2; --version) {
    const std::string symbol = "ncclProfiler_v" + std::to_string(version);
    if (const void* found = dlsym(library, symbol.c_str())) {
      plugin_version = version;
      table = static_cast<const Table*>(found);
      return;
    }
  }
  if (library != nullptr) dlclose(library);
  library = nullptr;
  load_failed = true;
}

const char* NameOrNull(const Identity& communicator) {
  return communicator.name.empty() ? nullptr : communicator.name.c_str();
}

int Init(Identity& who) {
  void* init = table.load()->init;
  if (plugin_version <= 3) return reinterpret_cast<InitV2>(init)(&who.context, &activation_mask);
  if (plugin_version == 4) {
    return reinterpret_cast<InitV4>(init)(&who.context, &activation_mask, NameOrNull(who), who.id,
                                          1, who.ranks, who.rank, DiscardLog);
  }
  return reinterpret_cast<InitV5>(init)(&who.context, who.id, &activation_mask, NameOrNull(who), 1,
                                        who.ranks, who.rank, DiscardLog);
}

void DescribeTask(const Identity& communicator, const Event& event, Descriptor& out) {
  const Operation& op = *event.operation;
  const uintptr_t buffer = 0x7f00'0000'0000;
  if (plugin_version <= 3) {
    // From v4 the communicator is given to init, and NCCL's adapters for older plugins omit it.
    const bool known = Version() <= 3;
    out.Put(known ? NameOrNull(communicator) : nullptr, known ? communicator.id : 0);
  }
  if (event.type == kCollective) {
    out.Put(event.sequence, op.function.c_str(), buffer, buffer, op.count, op.root_or_peer,
            op.datatype.c_str());
    if (plugin_version == 2) out.Put(size_t{0});  // Traffic in bytes.
    out.Put(static_cast<uint8_t>(op.is_symmetric ? 0 : kChannels), uint8_t{kWarps}, "RING",
            "SIMPLE");
  } else {
    out.Put(op.function.c_str(), buffer, op.datatype.c_str(), op.count, op.root_or_peer);
    if (plugin_version == Version() && plugin_version >= 4) out.Put(uint8_t{kChannels});
  }
  if (plugin_version == 5) out.Put(event.group);
}

Descriptor Describe(const Identity& communicator, const Event& event) {
  Descriptor out;
  if (plugin_version == 5) {
    out.Put(static_cast<uint64_t>(event.type), event.parent);
  } else {
    out.Put(static_cast<uint8_t>(event.type),
            event.type == kKernelChannel ? event.parent : event.group);
  }
  const bool is_task = event.type == kCollective || event.type == kPointToPoint;
  out.Put(is_task ? communicator.rank : 0);
  out.StartUnion();
  const Operation* op = event.operation;
  const bool is_in_graph = op != nullptr && op->stream->graph_being_built != nullptr;
  if (is_task) {
    DescribeTask(communicator, event, out);
  } else if (event.type == kGroupApi) {
    out.Put(is_in_graph, event.group_depth);
  } else if (event.type == kKernelChannel) {
    out.Put(static_cast<uint8_t>(event.channel), NowNs());
  } else if (event.type == kKernelLaunch) {
    out.Put(op->stream);
  } else if (event.type != kGroup) {
    out.Put(op->function.c_str(), op->count, op->datatype.c_str());
    if (event.type == kCollectiveApi) out.Put(op->root_or_peer);
    out.Put(op->stream, is_in_graph);
  }
  return out;
}

}  // namespace

int Release() {
  constexpr int kReleaseOfInterface[] = {0, 0, 22403, 22602, 22703, 22809};
  static const auto release = static_cast<int>(
      NumberKnob("FAKE_NCCL_RELEASE", kReleaseOfInterface[NumberKnob("FAKE_NCCL_VERSION", 5)]));
  return release;
}

int Version() {
  return Release() >= 22800 ? 5 : Release() >= 22700 ? 4 : Release() >= 22600 ? 3 : 2;
}

void AttachPlugin(Identity& communicator) {
  const std::lock_guard lock(load_mutex);
  ++references;
  if (library == nullptr && !load_failed) Load();
  // 2.28 goes on calling a plugin whose init failed; older releases drop it.
  if (HasPlugin() && Init(communicator) != 0 && Version() < 5) table = nullptr;
}

void DetachPlugin(Identity& communicator) {
  const std::lock_guard lock(load_mutex);
  if (HasPlugin() && communicator.context != nullptr) table.load()->finalize(communicator.context);
  if (--references > 0 || library == nullptr) return;
  table = nullptr;
  dlclose(library);
  library = nullptr;
}

bool HasPlugin() { return table != nullptr; }

int ActivationMask() {
  return HasPlugin() ? __atomic_load_n(&activation_mask, __ATOMIC_RELAXED) : 0;
}

void* StartEvent(const Identity& communicator, const Event& event) {
  if (!HasPlugin() || (event.type >= kGroupApi && plugin_version < 5)) return nullptr;
  void* handle = nullptr;
  table.load()->start_event(communicator.context, &handle, Describe(communicator, event).data());
  return handle;
}

void StopEvent(void* handle) {
  if (handle != nullptr && HasPlugin()) table.load()->stop_event(handle);
}

void RecordState(void* handle, EventState state) {
  if (handle != nullptr && HasPlugin()) table.load()->record_state(handle, state, nullptr);
}

}  // namespace fakes::nccl
