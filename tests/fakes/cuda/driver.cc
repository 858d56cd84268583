// The stand-in libcuda: injection, devices, and streams that run work in order in real time.

#include "tests/fakes/cuda/driver.h"

#include <cuda.h>
#include <cupti_driver_cbid.h>
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "tests/fakes/cuda/cards.h"

namespace fakes {
namespace {

constexpr uint64_t kLaunchLatencyNs = 4'000;
constexpr uint64_t kGapNs = 20;  // No work begins in the very nanosecond in which the last ends.
constexpr size_t kQueueDepth = 1024;

struct Queue : Stream {
  std::array<uint64_t, kQueueDepth> recent_ends_ns = {};
  uint64_t submitted = 0;
  uint64_t idle_at_ns = 0;
};

// Indexed by Work::Type.
constexpr uint32_t kSubmitIds[] = {
    CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel,       CUPTI_DRIVER_TRACE_CBID_cuMemcpyHtoDAsync_v2,
    CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2, CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoDAsync_v2,
    CUPTI_DRIVER_TRACE_CBID_cuMemcpyPeerAsync,    CUPTI_DRIVER_TRACE_CBID_cuMemsetD8Async};

thread_local Context* current_context = nullptr;
thread_local bool in_injection = false;

class SimulatedDriver final : public Driver {
 public:
  CUresult Init() {
    std::call_once(init_once_, [this] {
      ChooseCards();
      init_began_ = true;
      in_injection = true;
      Inject();
      in_injection = false;
      init_finished_ = true;
      if (Tool* listener = tool()) listener->OnInitialized();
    });
    return cards_.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
  }

  bool InitBegan() const override { return init_began_; }
  bool InitFinished() const override { return init_finished_; }
  const std::vector<int>& VisibleCards() const override { return cards_; }
  Context* CurrentContext() const override { return current_context; }
  void SetTool(Tool* tool) override { tool_ = tool; }
  Tool* tool() const override { return tool_; }

  Stream* NullStream(uint32_t device) override {
    std::unique_lock lock(mutex_);
    Stream*& slot = null_streams_[device];
    const bool is_new = slot == nullptr;
    if (is_new) {
      slot = AddStream(new Context{.id = device + 1, .device = device});
      slot->context->null_stream_id = slot->id;
    }
    Stream* stream = slot;
    lock.unlock();
    current_context = stream->context;
    if (Tool* listener = tool(); listener != nullptr && is_new) {
      listener->OnContext(*stream->context);
      listener->OnStream(*stream);
    }
    return stream;
  }

  std::vector<Stream*> Streams() override {
    const std::lock_guard lock(mutex_);
    return {queues_.begin(), queues_.end()};
  }

  bool Busy() override { return IdleAt(nullptr, nullptr) > NowNs(); }
  uint64_t IdleAtNs(const Stream* stream) override { return IdleAt(nullptr, stream); }

  Stream* CreateStream(uint32_t device) override {
    Context* context = NullStream(device)->context;
    const ApiScope scope(tool(), false, CUPTI_DRIVER_TRACE_CBID_cuStreamCreate);
    std::unique_lock lock(mutex_);
    Stream* stream = AddStream(context);
    lock.unlock();
    if (scope.tool() != nullptr) scope.tool()->OnStream(*stream);
    return stream;
  }

  void Submit(const Work& work, Stream* stream) override {
    const ApiScope scope(tool(), false, kSubmitIds[work.type]);
    const Execution execution = Schedule(work, stream);
    if (scope.tool() != nullptr) scope.tool()->OnWork(work, execution);
  }

  void LaunchGraph(const Graph& graph, Stream* stream) override {
    const ApiScope scope(tool(), false, CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch);
    for (const auto& host_node : graph.host_nodes) host_node();
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
      Execution execution = Schedule(graph.nodes[i], stream);
      execution.graph_id = graph.id;
      execution.graph_node_id = uint64_t{graph.id} << 32 | i;
      if (scope.tool() != nullptr) scope.tool()->OnWork(graph.nodes[i], execution);
    }
  }

  uint64_t Allocate(uint32_t device, uint64_t bytes) override {
    const Context& context = *NullStream(device)->context;
    const ApiScope scope(tool(), false, CUPTI_DRIVER_TRACE_CBID_cuMemAlloc_v2);
    std::unique_lock lock(mutex_);
    const uint64_t address = next_address_;
    next_address_ += (bytes / 512 + 1) * 512;
    allocations_[address] = bytes;
    lock.unlock();
    if (scope.tool() != nullptr) scope.tool()->OnMemory(context, true, address, bytes);
    return address;
  }

  void Free(uint32_t device, uint64_t address) override {
    const Context& context = *NullStream(device)->context;
    const ApiScope scope(tool(), false, CUPTI_DRIVER_TRACE_CBID_cuMemFree_v2);
    std::unique_lock lock(mutex_);
    const uint64_t bytes = allocations_[address];
    allocations_.erase(address);
    lock.unlock();
    if (scope.tool() != nullptr) scope.tool()->OnMemory(context, false, address, bytes);
  }

  void SynchronizeStream(Stream* stream) override {
    Wait(CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize, *stream->context, stream);
  }

  void SynchronizeDevice(uint32_t device) override {
    Wait(CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize, *NullStream(device)->context, nullptr);
  }

  void Call(uint32_t callback_id) override { const ApiScope scope(tool(), false, callback_id); }
  void GetDevice() override { Call(CUPTI_DRIVER_TRACE_CBID_cuCtxGetDevice); }

 private:
  void ChooseCards() {
    if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
      for (const std::string& card : Split(visible, ',')) {
        cards_.push_back(static_cast<int>(ToNumber(card)));
      }
      return;
    }
    for (int card = 0; card < CardCount(); ++card) cards_.push_back(card);
  }

  // Like the real driver, says nothing when the library or its entry point is missing.
  static void Inject() {
    const std::string path = TextKnob("CUDA_INJECTION64_PATH");
    void* library = path.empty() ? nullptr : dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) return;
    if (void* entry = dlsym(library, "InitializeInjection")) reinterpret_cast<int (*)()>(entry)();
  }

  Stream* AddStream(Context* context) {
    auto* queue = new Queue;
    queue->id = queues_.empty() ? 7 : static_cast<uint32_t>(12 + queues_.size());
    queue->context = context;
    queues_.push_back(queue);
    return queue;
  }

  Execution Schedule(const Work& work, Stream* stream) {
    current_context = stream->context;
    auto& queue = static_cast<Queue&>(*stream);
    const uint64_t now_ns = NowNs();
    std::unique_lock lock(mutex_);
    uint64_t& slot = queue.recent_ends_ns[queue.submitted++ % kQueueDepth];
    const uint64_t room_at_ns = slot;
    const uint64_t start_ns =
        std::max({now_ns + kLaunchLatencyNs, queue.idle_at_ns + kGapNs, work.not_before_ns});
    const uint64_t end_ns = start_ns + work.duration_ns;
    slot = queue.idle_at_ns = end_ns;
    lock.unlock();
    if (room_at_ns > now_ns) WaitUntil(room_at_ns);  // A launch blocks while the queue is full.
    return {.stream = stream, .start_ns = start_ns, .end_ns = end_ns};
  }

  // A null argument matches everything.
  uint64_t IdleAt(const Context* context, const Stream* stream) {
    const std::lock_guard lock(mutex_);
    uint64_t time_ns = 0;
    for (const Queue* queue : queues_) {
      if (context != nullptr && queue->context != context) continue;
      if (stream == nullptr || stream == queue) time_ns = std::max(time_ns, queue->idle_at_ns);
    }
    return time_ns;
  }

  void Wait(uint32_t callback_id, const Context& context, const Stream* stream) {
    const ApiScope scope(tool(), false, callback_id);
    const uint64_t start_ns = NowNs();
    // The real driver spins by default, which would starve other tests of a core.
    static const bool spins = NumberKnob("FAKE_CUDA_SPIN") != 0;
    const uint64_t idle_at_ns = IdleAt(&context, stream);
    while (spins && NowNs() < idle_at_ns) continue;
    WaitUntil(idle_at_ns);
    if (scope.tool() != nullptr) scope.tool()->OnWait(context, stream, start_ns);
  }

  std::once_flag init_once_;
  std::atomic<bool> init_began_ = false;
  std::atomic<bool> init_finished_ = false;
  std::atomic<Tool*> tool_ = nullptr;
  std::vector<int> cards_;

  std::mutex mutex_;
  std::map<uint32_t, Stream*> null_streams_;
  std::vector<Queue*> queues_;
  std::map<uint64_t, uint64_t> allocations_;
  uint64_t next_address_ = 0x7f00'0000'0000;
};

SimulatedDriver& TheDriver() {
  static auto* const driver = new SimulatedDriver;
  return *driver;
}

CUresult CheckDevice(CUdevice device) {
  if (!TheDriver().InitFinished()) return CUDA_ERROR_NOT_INITIALIZED;
  const bool exists = static_cast<size_t>(device) < TheDriver().VisibleCards().size();
  return exists ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

}  // namespace

Driver* FakeCudaDriver() { return &TheDriver(); }

}  // namespace fakes

using fakes::CheckDevice;
using fakes::TheDriver;

CUresult cuInit(unsigned int /*flags*/) {
  if (fakes::in_injection) {
    fakes::Misuse("cuInit was called from InitializeInjection");
  }
  return TheDriver().Init();
}

CUresult cuDriverGetVersion(int* version) {
  *version = static_cast<int>(fakes::NumberKnob("FAKE_CUDA_DRIVER_VERSION", 13000));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  if (!TheDriver().InitFinished()) return CUDA_ERROR_NOT_INITIALIZED;
  *count = static_cast<int>(TheDriver().VisibleCards().size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CheckDevice(ordinal);
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  std::snprintf(name, static_cast<size_t>(size), "%s", fakes::kCardName);
  return CheckDevice(device);
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  if (const CUresult result = CheckDevice(device); result != CUDA_SUCCESS) return result;
  const int card = TheDriver().VisibleCards()[static_cast<size_t>(device)];
  std::memcpy(uuid->bytes, fakes::CardUuid(card).data(), sizeof(uuid->bytes));
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  if (!TheDriver().InitFinished()) return CUDA_ERROR_NOT_INITIALIZED;
  *context = reinterpret_cast<CUcontext>(TheDriver().CurrentContext());
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  if (!TheDriver().InitFinished()) return CUDA_ERROR_NOT_INITIALIZED;
  const bool is_on =
      stream != nullptr && reinterpret_cast<fakes::Stream*>(stream)->graph_being_built != nullptr;
  *status = is_on ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  CUstreamCaptureStatus capture{};
  if (const CUresult error = cuStreamIsCapturing(stream, &capture)) return error;
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE) fakes::Misuse("cuStreamGetId spoiled a capture");
  *id = stream == nullptr ? TheDriver().CurrentContext()->null_stream_id
                          : reinterpret_cast<const fakes::Stream*>(stream)->id;
  return CUDA_SUCCESS;
}
