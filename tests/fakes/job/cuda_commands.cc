// Commands that use the stand-in driver and runtime.

#include <cuda.h>
#include <cupti_driver_cbid.h>
#include <dlfcn.h>

#include <atomic>
#include <mutex>
#include <set>

#include "tests/fakes/cuda/cards.h"
#include "tests/fakes/job/command.h"

namespace fakes::job {
namespace {

struct Objects {
  std::mutex mutex;
  std::set<std::string> names;
  std::map<std::pair<uint32_t, uint32_t>, Stream*> streams;  // By device and number.
  std::map<std::string, uint64_t> allocations;
  std::map<std::string, Graph> graphs;
};

Objects& objects = *new Objects;
std::atomic<Api*> runtime = nullptr;
std::atomic<uint32_t> device = 0;
thread_local Graph* graph_being_built = nullptr;

// Loads the runtime by path, as frameworks installed from wheels do.
void Init(const Arguments& /*arguments*/) {
  const std::string path = TextKnob("FAKE_CUDA_RUNTIME", ProgramFolder() + "/libcudart.so.13");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw std::runtime_error(dlerror());
  if (cuInit(0) != CUDA_SUCCESS) throw std::runtime_error("no device");
  runtime = reinterpret_cast<Api* (*)()>(dlsym(library, "FakeCudaRuntime"))();
  FakeCudaDriver()->NullStream(device);
}

Api& FindApi(const Arguments& arguments) {
  if (runtime == nullptr) throw std::runtime_error("init comes first");
  return arguments.Text("api") == "driver" ? *FakeCudaDriver() : *runtime;
}

std::array<int32_t, 3> Dimensions(const std::string& text) {
  std::array<int32_t, 3> result = {1, 1, 1};
  const std::vector<std::string> parts = Split(text, ',');
  for (size_t i = 0; i < parts.size(); ++i) result.at(i) = std::stoi(parts[i]);
  return result;
}

Work Kernel(const Arguments& arguments, uint64_t default_ns) {
  const std::lock_guard lock(objects.mutex);
  return {.duration_ns = arguments.Option("ns", default_ns),
          .name = objects.names.insert(arguments.Word(0)).first->c_str(),
          .grid = Dimensions(arguments.Text("grid", "1")),
          .block = Dimensions(arguments.Text("block", "128")),
          .registers = arguments.Option<uint16_t>("regs", 32),
          .static_shared = arguments.Option("shared", 0),
          .dynamic_shared = arguments.Option("dynamic", 0)};
}

void Submit(const Arguments& arguments, const Work& work, uint64_t count) {
  if (graph_being_built != nullptr) {
    graph_being_built->nodes.insert(graph_being_built->nodes.end(), count, work);
    return;
  }
  Api& api = FindApi(arguments);
  Stream* stream = FindStream(arguments);
  const auto rate = arguments.Option<uint64_t>("rate", 0);
  const uint64_t batch = rate / 1000 + 1;  // Paces about once a millisecond, by sleeping.
  const uint64_t start_ns = NowNs();
  for (uint64_t i = 0; i < count; ++i) {
    if (rate != 0 && i % batch == 0) WaitUntil(start_ns + i * 1'000'000'000 / rate);
    api.Submit(work, stream);
  }
}

void Transfer(const Arguments& arguments, Work::Type type, size_t first_word) {
  const uint64_t bytes = arguments.Number(first_word);
  const Work work = {.type = type,
                     .duration_ns = arguments.Option("ns", 2'000 + bytes / 50),
                     .bytes = bytes,
                     .pinned = arguments.Option("pinned", false),
                     .peer_device = arguments.Option<uint32_t>("to", 1)};
  Submit(arguments, work, arguments.Number(first_word + 1, 1));
}

void Copy(const Arguments& arguments) {
  const std::map<std::string, Work::Type> types = {{"htod", Work::kHostToDevice},
                                                   {"dtoh", Work::kDeviceToHost},
                                                   {"dtod", Work::kDeviceToDevice},
                                                   {"peer", Work::kPeerCopy}};
  Transfer(arguments, types.at(arguments.Word(0)), 1);
}

void SetDevice(const Arguments& arguments) {
  FindApi(arguments);
  if (arguments.Number(0) >= FakeCudaDriver()->VisibleCards().size()) {
    throw std::runtime_error("no such device");
  }
  device = static_cast<uint32_t>(arguments.Number(0));
}

void Allocate(const Arguments& arguments) {
  const uint64_t address = FindApi(arguments).Allocate(device, arguments.Number(1));
  const std::lock_guard lock(objects.mutex);
  objects.allocations[arguments.Word(0)] = address;
}

void Free(const Arguments& arguments) {
  const std::lock_guard lock(objects.mutex);
  FindApi(arguments).Free(device, objects.allocations.at(arguments.Word(0)));
}

void Synchronize(const Arguments& arguments) {
  if (arguments.Text("stream").empty()) return FindApi(arguments).SynchronizeDevice(device);
  FindApi(arguments).SynchronizeStream(FindStream(arguments));
}

void GetDevice(const Arguments& arguments) {
  for (uint64_t i = arguments.Number(0, 1); i > 0; --i) FindApi(arguments).GetDevice();
}

// What the runtime, cuBLAS and NCCL ask around each launch.
void AskQuestions(const Arguments& /*arguments*/) {
  for (const uint32_t id :
       {CUPTI_DRIVER_TRACE_CBID_cuCtxGetDevice_v2, CUPTI_DRIVER_TRACE_CBID_cuPointerGetAttribute,
        CUPTI_DRIVER_TRACE_CBID_cuPointerGetAttributes,
        CUPTI_DRIVER_TRACE_CBID_cuStreamGetCaptureInfo_v3}) {
    FakeCudaDriver()->Call(id);
  }
}

void BeginGraph(const Arguments& arguments) {
  Stream* stream = FindStream(arguments);
  const std::lock_guard lock(objects.mutex);
  const Graph empty = {.id = static_cast<uint32_t>(objects.graphs.size() + 1)};
  stream->graph_being_built = graph_being_built =
      &objects.graphs.try_emplace(arguments.Word(0), empty).first->second;
}

void EndGraph(const Arguments& arguments) {
  FindStream(arguments)->graph_being_built = graph_being_built = nullptr;
}

void LaunchGraph(const Arguments& arguments) {
  std::unique_lock lock(objects.mutex);
  const Graph graph = objects.graphs.at(arguments.Word(0));
  lock.unlock();
  Stream* stream = FindStream(arguments);
  for (uint64_t i = arguments.Number(1, 1); i > 0; --i)
    FindApi(arguments).LaunchGraph(graph, stream);
}

}  // namespace

Stream* FindStream(const Arguments& arguments) {
  Api& api = FindApi(arguments);
  const auto number = arguments.Option<uint32_t>("stream", 0);
  if (number == 0) return FakeCudaDriver()->NullStream(device);
  const std::lock_guard lock(objects.mutex);
  Stream*& stream = objects.streams[{device, number}];
  if (stream == nullptr) stream = api.CreateStream(device);
  return stream;
}

Commands CudaCommands() {
  return {
      {"init", Init},
      {"device", SetDevice},
      {"kernel", [](const Arguments& a) { Submit(a, Kernel(a, 5'000), a.Number(1, 1)); }},
      {"flood", [](const Arguments& a) { Submit(a, Kernel(a, 100), a.Number(1)); }},
      {"copy", Copy},
      {"memset", [](const Arguments& a) { Transfer(a, Work::kMemset, 0); }},
      {"malloc", Allocate},
      {"free", Free},
      {"sync", Synchronize},
      {"get-device", GetDevice},
      {"ask-questions", AskQuestions},
      {"stream-id", [](const Arguments& a) { Reply(FindStream(a)->id); }},
      {"fill-memory",
       [](const Arguments& a) { FindApi(a).Allocate(device, kCardMemoryBytes - a.Number(0)); }},
      {"graph-begin", BeginGraph},
      {"graph-end", EndGraph},
      {"graph-launch", LaunchGraph},
  };
}

}  // namespace fakes::job
