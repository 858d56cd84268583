// What the stand-in driver offers to jobs (Api) and to the stand-in CUPTI (Driver, Tool).

#ifndef TESTS_FAKES_CUDA_DRIVER_H_
#define TESTS_FAKES_CUDA_DRIVER_H_

#include <array>
#include <cstdint>
#include <ctime>
#include <functional>
#include <vector>

namespace fakes {

inline uint64_t NowNs() {
  timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return static_cast<uint64_t>(now.tv_sec) * 1'000'000'000 + static_cast<uint64_t>(now.tv_nsec);
}

inline void WaitUntil(uint64_t time_ns) {
  constexpr uint64_t kSpinNs = 50'000;
  for (uint64_t now = NowNs(); now < time_ns; now = NowNs()) {
    if (time_ns - now < kSpinNs) continue;
    const timespec until = {static_cast<time_t>(time_ns / 1'000'000'000),
                            static_cast<time_t>(time_ns % 1'000'000'000)};
    clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &until, nullptr);
  }
}

// One operation on a stream.
struct Work {
  enum Type { kKernel, kHostToDevice, kDeviceToHost, kDeviceToDevice, kPeerCopy, kMemset };

  Type type = kKernel;
  uint64_t duration_ns = 0;
  uint64_t not_before_ns = 0;
  const char* name = nullptr;  // Lives as long as the process.
  std::array<int32_t, 3> grid = {1, 1, 1};
  std::array<int32_t, 3> block = {128, 1, 1};
  uint16_t registers = 32;
  int32_t static_shared = 0;
  int32_t dynamic_shared = 0;
  uint64_t bytes = 0;
  bool pinned = false;
  uint32_t peer_device = 0;
};

struct Graph {
  uint32_t id = 0;
  std::vector<Work> nodes;
  std::vector<std::function<void()>> host_nodes;  // They run at each launch.
};

// A CUcontext points to one of these, and a CUstream to a Stream. Neither is ever destroyed.
struct Context {
  uint32_t id = 0;
  uint32_t device = 0;
  uint32_t null_stream_id = 0;
};

struct Stream {
  uint32_t id = 0;
  Context* context = nullptr;
  Graph* graph_being_built = nullptr;
};

// When and where a Work runs.
struct Execution {
  const Stream* stream = nullptr;
  uint64_t start_ns = 0;
  uint64_t end_ns = 0;
  uint32_t graph_id = 0;
  uint64_t graph_node_id = 0;
};

// The calls of a job. The driver and the runtime both have them; the runtime's call the driver's.
class Api {
 public:
  virtual Stream* CreateStream(uint32_t device) = 0;
  virtual void Submit(const Work& work, Stream* stream) = 0;
  virtual void LaunchGraph(const Graph& graph, Stream* stream) = 0;
  virtual uint64_t Allocate(uint32_t device, uint64_t bytes) = 0;
  virtual void Free(uint32_t device, uint64_t address) = 0;
  virtual void SynchronizeStream(Stream* stream) = 0;
  virtual void SynchronizeDevice(uint32_t device) = 0;
  virtual void GetDevice() = 0;  // Does nothing: the kind of call that profilers filter out.

 protected:
  ~Api() = default;
};

struct ApiCall {
  bool runtime = false;
  uint32_t callback_id = 0;
  // The rest belongs to the tool.
  const ApiCall* outer = nullptr;
  uint32_t correlation_id = 0;
  uint64_t start_ns = 0;
  uint64_t correlation_data = 0;
};

// Hears of all that the driver does, on the calling thread and with no driver lock held.
class Tool {
 public:
  virtual void OnEnter(ApiCall& call) = 0;
  virtual void OnExit(ApiCall& call) = 0;
  virtual void OnWork(const Work& work, const Execution& execution) = 0;
  virtual void OnMemory(const Context& context, bool allocate, uint64_t address,
                        uint64_t bytes) = 0;
  // `stream` is null for a wait on the whole context.
  virtual void OnWait(const Context& context, const Stream* stream, uint64_t start_ns) = 0;
  virtual void OnInitialized() = 0;
  virtual void OnContext(Context& context) = 0;
  virtual void OnStream(Stream& stream) = 0;

 protected:
  ~Tool() = default;
};

class Driver : public Api {
 public:
  virtual bool InitBegan() const = 0;
  virtual bool InitFinished() const = 0;
  virtual const std::vector<int>& VisibleCards() const = 0;  // Indexed by device ordinal.
  virtual Stream* NullStream(uint32_t device) = 0;           // Creates the context on first use.
  virtual std::vector<Stream*> Streams() = 0;
  virtual Context* CurrentContext() const = 0;
  virtual bool Busy() = 0;
  virtual uint64_t IdleAtNs(const Stream* stream) = 0;
  virtual void Call(uint32_t callback_id) = 0;  // Any call that does no work.
  virtual void SetTool(Tool* tool) = 0;
  virtual Tool* tool() const = 0;

 protected:
  ~Driver() = default;
};

// Brackets one API call. A call that began before the tool attached stays unseen.
class ApiScope {
 public:
  ApiScope(Tool* tool, bool runtime, uint32_t callback_id)
      : tool_(tool), call_{.runtime = runtime, .callback_id = callback_id} {
    if (tool_ != nullptr) tool_->OnEnter(call_);
  }
  ApiScope(const ApiScope&) = delete;
  ApiScope& operator=(const ApiScope&) = delete;
  ~ApiScope() {
    if (tool_ != nullptr) tool_->OnExit(call_);
  }

  Tool* tool() const { return tool_; }

 private:
  Tool* tool_;
  ApiCall call_;
};

extern "C" Driver* FakeCudaDriver();  // In libcuda.
extern "C" Api* FakeCudaRuntime();    // In libcudart.

}  // namespace fakes

#endif  // TESTS_FAKES_CUDA_DRIVER_H_
