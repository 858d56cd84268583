// The stand-in libnccl: launches and profiler events in the order of NCCL 2.24 (v2), 2.26 (v3),
// 2.27 (v4), and 2.28 and later (v5).

#include "tests/fakes/nccl/nccl.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "tests/fakes/knobs.h"
#include "tests/fakes/nccl/plugin.h"
#include "tests/fakes/serial_thread.h"

namespace fakes::nccl {

struct Communicator {
  Identity identity;
  std::map<std::string, uint64_t> sequences;  // By function.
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

  bool is_collective() const {
    return operation.function != "Send" && operation.function != "Recv";
  }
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

void RunTaskEvents(Plan plan) {
  Communicator& communicator = *plan.communicator;
  if (Version() == 2) {
    const int mask = ActivationMask() & ~kGroup;  // 2.24 reads it here, not at the call.
    for (Task& task : plan.tasks) task.mask = mask;
  }
  void* group_handle = nullptr;
  if ((plan.Mask() & kPlanEvents) != 0) group_handle = StartEvent(communicator.identity, {kGroup});
  std::vector<void*> handles;
  for (const Task& task : plan.tasks) {
    const EventType type = task.is_collective() ? kCollective : kPointToPoint;
    // Before v5, a plugin that gives no handle for the group hears of none of its tasks.
    const bool wanted = (task.mask & ((Version() == 2 ? kCollective : type) | kBelowTasks)) != 0 &&
                        (group_handle != nullptr || Version() >= 5);
    uint64_t& sequence = communicator.sequences[task.operation.function];
    if (wanted) {
      handles.push_back(StartEvent(
          communicator.identity, {type, &task.operation, task.api_handle, group_handle, sequence}));
    }
    // 2.24 counts only what it reports, and later releases all but what is in a graph.
    if (Version() == 2 ? wanted : !plan.is_in_graph) ++sequence;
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
  if (graph != nullptr) {
    graph->host_nodes.emplace_back([plan] {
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
    FakeCudaDriver()->Submit(kernel, first.stream);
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

void DestroyCommunicator(Communicator* communicator) {
  if (SerialThread* thread = CallbackThread()) thread->WaitUntilIdle();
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

extern "C" int ncclGetVersion(int* version) {
  *version = Release();
  return 0;
}

}  // namespace fakes::nccl
