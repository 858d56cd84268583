// A communicator's proxy thread, as far as it gives kernel-channel events in NCCL 2.27 to 2.30.
//
// The GPU and the host each count a channel's work. For work that was called with kKernelChannel,
// the GPU publishes its count in a ring of 64 slots, at the start and at the end. The proxy thread
// polls the slot of the host's count until that holds at least the host's count.

#ifndef TESTS_FAKES_NCCL_PROXY_H_
#define TESTS_FAKES_NCCL_PROXY_H_

#include <array>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "tests/fakes/nccl/plugin.h"

namespace fakes::nccl {

class Proxy {
 public:
  explicit Proxy(const Identity& communicator) : communicator_(communicator) {}
  // Stops at once, as an abort does.
  ~Proxy();

  // The GPU runs one piece of work. Only its last channel takes until `end_ns`.
  void RunOnGpu(bool publishes, uint64_t start_ns, uint64_t end_ns);
  // The host counts one piece of work, and returns its count.
  uint64_t CountOnHost();
  // `parent` is the plugin's handle of the work.
  void Watch(uint64_t count, void* parent);

  // Waits for the GPU's work. Returns the channels that the thread would then poll for ever.
  size_t Drain();

 private:
  static constexpr size_t kSlots = 64;

  struct Write {
    uint64_t* slot;
    uint64_t count;
  };
  struct Poll {
    uint64_t count;
    int channel;
    void* parent;
    bool is_skipped;
    bool has_started = false;
    void* handle = nullptr;
  };

  void Run();
  // True once the channel has finished.
  bool Advance(Poll& poll);

  const Identity& communicator_;
  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t gpu_count_ = 0;
  uint64_t host_count_ = 0;
  uint64_t watched_ = 0;
  std::array<std::array<uint64_t, kSlots>, kChannels> started_ = {};
  std::array<std::array<uint64_t, kSlots>, kChannels> completed_ = {};
  std::multimap<uint64_t, Write> future_writes_;  // By time.
  std::list<Poll> polls_;
  void* last_handle_ = nullptr;
  bool has_news_ = false;
  bool is_stopping_ = false;
  std::thread thread_;  // From the first work that asks for these events.
};

}  // namespace fakes::nccl

#endif  // TESTS_FAKES_NCCL_PROXY_H_
