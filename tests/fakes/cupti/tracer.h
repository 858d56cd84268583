// The stand-in CUPTI's state, and the records and callbacks that the driver's actions give.

#ifndef TESTS_FAKES_CUPTI_TRACER_H_
#define TESTS_FAKES_CUPTI_TRACER_H_

#include <cupti.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <span>

#include "tests/fakes/cuda/driver.h"
#include "tests/fakes/cupti/buffers.h"

namespace fakes::cupti {

inline constexpr uint32_t kMaxCallbackId = 2048;
using Switches = std::array<std::atomic<bool>, kMaxCallbackId>;

inline void SetAll(Switches& switches, bool on) {
  for (std::atomic<bool>& one : switches) one.store(on, std::memory_order_relaxed);
}

// Never freed: another thread may still be inside its callback after cuptiUnsubscribe.
struct Subscriber {
  CUpti_CallbackFunc callback = nullptr;
  void* user_data = nullptr;
  std::array<Switches, CUPTI_CB_DOMAIN_SIZE> enabled = {};
};

// What a client of the activity API has asked for. The global API has one for all its callers.
struct Client {
  void Reset();
  uint32_t ThreadId() const;

  alignas(128) Buffers buffers;
  std::atomic<Subscriber*> subscriber = nullptr;
  std::array<std::atomic<bool>, CUPTI_ACTIVITY_KIND_COUNT> kinds = {};
  Switches runtime_calls = {};
  Switches driver_calls = {};
  std::atomic<CUpti_ActivityThreadIdType> thread_id_type;
};

// The first subscriber decides whether there may be others, for the life of the process.
enum class Policy { kUndecided, kAlone, kShared };

class Tracer final : public Tool {
 public:
  Tracer() { Reset(); }

  // Back to the state before the first call, detached from the driver.
  void Reset();
  void Dump(Client& client, CUpti_ActivityKind kind);
  static void AddOverhead(Client& client, CUpti_ActivityOverheadKind kind);
  static bool InExitCallback();

  void OnEnter(ApiCall& call) override;
  void OnExit(ApiCall& call) override;
  void OnWork(const Work& work, const Execution& execution) override;
  void OnMemory(const Context& context, bool allocate, uint64_t address, uint64_t bytes) override;
  void OnWait(const Context& context, const Stream* stream, uint64_t start_ns) override;
  void OnInitialized() override;
  void OnContext(Context& context) override;
  void OnStream(Stream& stream) override;

  std::atomic<Driver*> driver = nullptr;  // Stays set after Reset().
  std::array<Client, 3> all_clients;      // The first also serves the global API.
  std::atomic<Policy> policy = Policy::kUndecided;
  std::atomic<bool> used_scoped_api = false;  // For good: nothing resets it.
  std::atomic<int> sessions = 0;
  std::array<std::atomic<uint64_t>, 11> attributes = {};
  std::atomic<pid_t> pid = 0;  // Of the process that attached.

 private:
  void Notify(CUpti_CallbackDomain domain, uint32_t id, const void* data);
  void NotifyApi(ApiCall& call, CUpti_ApiCallbackSite site);
  std::span<Client> clients() {
    return {all_clients.data(), policy == Policy::kShared ? all_clients.size() : 1};
  }
  // For the clients that have its kind enabled.
  template <typename Record>
  void Add(const Record& record, uint64_t ready_ns = 0);
  uint32_t CorrelationIdOf(const ApiCall& call);
  void OnKernel(Client& client, const Work& work, Execution execution);
  void FailFatally();

  std::atomic<uint32_t> last_graph_launch_id_ = 0;
  std::atomic<uint32_t> last_correlation_id_ = 0;
  std::atomic<uint64_t> kernels_ = 0;
};

}  // namespace fakes::cupti

#endif  // TESTS_FAKES_CUPTI_TRACER_H_
