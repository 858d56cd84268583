// The stand-in libnccl: launches and profiler events in the order of NCCL 2.24 (v2), 2.26 (v3),
// 2.27 (v4), and 2.28 and later (v5).

#include "tests/fakes/nccl/nccl.h"

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "tests/fakes/knobs.h"
#include "tests/fakes/nccl/plugin.h"
#include "tests/fakes/nccl/proxy.h"
#include "tests/fakes/serial_thread.h"

namespace fakes::nccl {

struct Communicator {
  Identity identity;
  std::map<std::string, uint64_t> sequences;  // By function.
  std::unique_ptr<Proxy> proxy = std::make_unique<Proxy>(identity);
  uint64_t idle_at_ns = 0;  // Its kernels run in order, whatever their streams.
};

namespace {

// Asking for one of these also turns on the events above it.
constexpr int kBelowTasks = kProxyOp | kProxyStep | kKernelChannel | kNetPlugin;
constexpr int kPlanEvents = kGroup | kCollective | kPointToPoint | kBelowTasks;
constexpr int kApiEvents = kGroupApi | kCollectiveApi | kPointToPointApi | kKernelLaunch;

struct Task {
  Operation operation;
  int mask = 0;
  void* api_handle = nullptr;  // Already stopped when the task's own event names it as parent.
  uint64_t host_count = 0;     // What the proxy thread is to wait for, or 0.

  bool is_collective() const {
    return operation.function != "Send" && operation.function != "Recv";
  }
  bool has_channel_events() const { return (mask & kKernelChannel) != 0; }
};

struct Plan {
  Communicator* communicator = nullptr;
  std::vector<Task> tasks;
  bool is_in_graph = false;

  int Mask() const {
    for (const Task& task : tasks) {
      if (task.mask != 0) return task.mask;
    }
    return 0;
  }
};

struct Group {
  int depth = 0;
  bool api_started = false;
  void* api_handle = nullptr;
  std::vector<Plan> plans;
};

thread_local Group group;

// Where CUDA runs host callbacks.
SerialThread& HostThread() {
  static auto* const thread = new SerialThread;
  return *thread;
}

// Null unless task events run there.
SerialThread* CallbackThread() {
  static const bool uses_callbacks = NumberKnob("FAKE_NCCL_CALLBACK_THREAD") != 0;
  return uses_callbacks ? &HostThread() : nullptr;
}

// The host does not count a transfer to itself, although the GPU does.
void CountOnHost(Communicator& communicator, Task& task) {
  const Operation& operation = task.operation;
  const bool is_to_itself =
      !task.is_collective() && operation.root_or_peer == communicator.identity.rank;
  if (!is_to_itself && !operation.is_symmetric) task.host_count = communicator.proxy->CountOnHost();
}

// The operations of a kernel run one after the other.
void RunOnGpu(const Plan& plan, uint64_t start_ns) {
  for (const Task& task : plan.tasks) {
    const uint64_t end_ns = start_ns + task.operation.duration_ns;
    if (!task.operation.is_symmetric) {
      plan.communicator->proxy->RunOnGpu(task.has_channel_events(), start_ns, end_ns);
    }
    start_ns = end_ns;
  }
}

void RunTaskEvents(Plan plan) {
  Communicator& communicator = *plan.communicator;
  if (Version() == 2) {
    const int mask = ActivationMask() & ~kGroup;  // 2.24 reads it here, not at the call.
    for (Task& task : plan.tasks) task.mask = mask;
  }
  void* group_handle = nullptr;
  if ((plan.Mask() & kPlanEvents) != 0) group_handle = StartEvent(communicator.identity, {kGroup});
  std::vector<void*> handles;
  for (Task& task : plan.tasks) {
    const EventType type = task.is_collective() ? kCollective : kPointToPoint;
    // Before v5, a plugin that gives no handle for the group hears of none of its tasks.
    const bool wanted = (task.mask & ((Version() == 2 ? kCollective : type) | kBelowTasks)) != 0 &&
                        (group_handle != nullptr || Version() >= 5);
    uint64_t& sequence = communicator.sequences[task.operation.function];
    if (wanted) {
      handles.push_back(StartEvent(
          communicator.identity, {type, &task.operation, task.api_handle, group_handle, sequence}));
    }
    if (wanted && task.has_channel_events()) {
      if (plan.is_in_graph) CountOnHost(communicator, task);
      if (task.host_count != 0) communicator.proxy->Watch(task.host_count, handles.back());
    }
    // 2.24 counts only what it reports. Later releases count all but the replays of a graph that
    // have no kernel-channel events.
    if (Version() == 2 ? wanted : !plan.is_in_graph || task.has_channel_events()) ++sequence;
  }
  for (void* handle : handles) StopEvent(handle);
  StopEvent(group_handle);
}

// The name is that of a representative specialization, whatever the type and protocol.
const char* KernelName(const Task& task) {
  static std::mutex mutex;
  static auto* const names = new std::map<std::string, std::string>;
  const std::string& function = task.operation.function;
  std::string name = "ncclDevKernel_" + (task.is_collective() ? function : "SendRecv");
  if (function.find("Reduce") != std::string::npos) name += "_Sum_f32";
  if (task.is_collective()) name += "_RING_LL";
  name = "_Z" + std::to_string(name.size()) + name + "24ncclDevKernelArgsStorageILm4096EE";
  const std::lock_guard lock(mutex);
  return names->try_emplace(name, name).first->second.c_str();
}

void Launch(Plan& plan, void* group_api_handle) {
  std::stable_partition(plan.tasks.begin(), plan.tasks.end(), std::mem_fn(&Task::is_collective));
  const Operation& first = plan.tasks.front().operation;
  Work kernel = {.name = KernelName(plan.tasks.front()),
                 .grid = {kChannels, 1, 1},
                 .block = {kWarps * 32, 1, 1},
                 .registers = 96,
                 .dynamic_shared = 82'240};
  for (const Task& task : plan.tasks) kernel.duration_ns += task.operation.duration_ns;
  Graph* graph = first.stream->graph_being_built;
  plan.is_in_graph = graph != nullptr;
  // Work in a graph is counted here, once, unless the proxy thread is to see each replay.
  for (Task& task : plan.tasks) {
    if (graph == nullptr || !task.has_channel_events()) CountOnHost(*plan.communicator, task);
  }
  if (graph != nullptr) {
    graph->host_nodes.emplace_back([plan] {
      RunOnGpu(plan, NowNs());
      HostThread().Post([plan] { RunTaskEvents(plan); });
      HostThread().WaitUntilIdle();
    });
  } else if (SerialThread* thread = CallbackThread()) {
    // The callback is queued before the launch, and the kernel waits for it.
    static const auto delay_us = static_cast<uint64_t>(NumberKnob("FAKE_NCCL_CALLBACK_US", 200));
    const uint64_t due_ns = NowNs() + delay_us * 1000;
    kernel.not_before_ns = due_ns + 500'000;
    thread->Post([plan, due_ns] {
      WaitUntil(due_ns);
      RunTaskEvents(plan);
    });
  }
  void* launch_handle = nullptr;
  if ((plan.Mask() & kKernelLaunch) != 0) {
    launch_handle =
        StartEvent(plan.communicator->identity, {kKernelLaunch, &first, group_api_handle});
  }
  if (graph != nullptr) {
    graph->nodes.push_back(kernel);
  } else {
    uint64_t& idle_at_ns = plan.communicator->idle_at_ns;
    kernel.not_before_ns = std::max(kernel.not_before_ns, idle_at_ns);
    FakeCudaDriver()->Submit(kernel, first.stream);
    idle_at_ns = FakeCudaDriver()->IdleAtNs(first.stream);
    RunOnGpu(plan, idle_at_ns - kernel.duration_ns);
  }
  StopEvent(launch_handle);
  if (graph == nullptr && CallbackThread() == nullptr) RunTaskEvents(plan);
}

}  // namespace

Communicator* CreateCommunicator(const std::string& name, uint64_t id, int rank, int ranks) {
  auto* communicator = new Communicator{.identity = {name, id, rank, ranks}};
  AttachPlugin(communicator->identity);
  return communicator;
}

void AwaitEvents(Communicator* communicator) {
  if (SerialThread* thread = CallbackThread()) thread->WaitUntilIdle();
  if (communicator->proxy->Drain() > 0) {
    Misuse("the proxy thread waits for a count that the GPU never publishes");
  }
}

void DestroyCommunicator(Communicator* communicator) {
  AwaitEvents(communicator);
  AbortCommunicator(communicator);
}

void AbortCommunicator(Communicator* communicator) {
  if (SerialThread* thread = CallbackThread()) thread->WaitUntilIdle();
  communicator->proxy.reset();
  DetachPlugin(communicator->identity);
  delete communicator;
}

void GroupStart() { ++group.depth; }

void GroupEnd() {
  if (--group.depth > 0) return;
  RecordState(group.api_handle, kGroupEndApiStart);
  for (Plan& plan : group.plans) {
    if (NumberKnob("FAKE_NCCL_NONBLOCKING") == 0) {
      Launch(plan, group.api_handle);
    } else {
      std::thread(Launch, std::ref(plan), group.api_handle).join();
    }
  }
  StopEvent(group.api_handle);
  group = {};
}

void Enqueue(Communicator* communicator, const Operation& operation) {
  // A rank that is alone only copies its buffer, and the profiler hears nothing of it.
  if (communicator->identity.ranks == 1 && Task{operation}.is_collective()) {
    return FakeCudaDriver()->Submit(
        {.type = Work::kDeviceToDevice, .duration_ns = operation.duration_ns}, operation.stream);
  }
  GroupStart();
  Task task = {.operation = operation, .mask = ActivationMask()};
  if (!group.api_started && (task.mask & (kPlanEvents | kApiEvents)) != 0) {
    group.api_started = true;
    group.api_handle =
        StartEvent(communicator->identity, {.type = kGroupApi, .group_depth = group.depth});
    RecordState(group.api_handle, kGroupStartApiStop);
  }
  const EventType api_type = task.is_collective() ? kCollectiveApi : kPointToPointApi;
  const EventType task_type = task.is_collective() ? kCollective : kPointToPoint;
  if ((task.mask & (api_type | task_type | kBelowTasks)) != 0) {
    task.api_handle = StartEvent(communicator->identity, {api_type, &operation, group.api_handle});
    StopEvent(task.api_handle);
  }
  // These releases rebuild a Broadcast's task later, and leave out what the profiler needs.
  if (operation.function == "Broadcast" && Release() >= 22902 && Release() <= 23007) {
    task = {.operation = operation};
  }
  auto plan = std::find_if(group.plans.begin(), group.plans.end(),
                           [&](const Plan& other) { return other.communicator == communicator; });
  if (plan == group.plans.end()) plan = group.plans.insert(plan, {communicator});
  plan->tasks.push_back(task);
  GroupEnd();
}

void EnqueueAllToAll(Communicator* communicator, Operation operation) {
  GroupStart();
  for (int peer = 0; peer < communicator->identity.ranks; ++peer) {
    operation.root_or_peer = peer;
    for (const char* function : {"Send", "Recv"}) {
      operation.function = function;
      Enqueue(communicator, operation);
    }
  }
  GroupEnd();
}

// For jobs in Python: one all-reduce on that communicator, which is made at its first use.
extern "C" void FakeNcclAllReduce(int id, int rank, int ranks) {
  static auto& by_id = *new std::map<int, Communicator*>;
  Communicator*& communicator = by_id[id];
  if (communicator == nullptr) communicator = CreateCommunicator("", id, rank, ranks);
  Enqueue(communicator, {.function = "AllReduce",
                         .datatype = "ncclBfloat16",
                         .count = 1,
                         .stream = FakeCudaDriver()->NullStream(0)});
}

extern "C" int ncclGetVersion(int* version) {
  *version = Release();
  return 0;
}

}  // namespace fakes::nccl
