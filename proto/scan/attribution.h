// Charges events to the four trees of a profile. Host time goes by how events nest. A kernel's time
// goes to the scope, operator and Python frame that launched it. A backward op's time goes to the
// Python frame of its forward op.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/analysis/decoded_event.h"
#include "proto/analysis/idle_threads.h"
#include "proto/scan/call_stack.h"
#include "proto/scan/thread_samples.h"
#include "proto/scan/thread_timeline.h"

namespace planetrace::report {

using analysis::DecodedEvent;
using analysis::EventDecoder;
using enum analysis::Field;

struct HeldCall {
  NodeId node = kRoot;
  int64_t ps = 0;
};

// The state of one host thread during the scan.
struct Thread {
  CallStack scopes;
  CallStack code;
  int64_t step_start_ps = 0;  // These two are of the last step that began on it.
  int64_t step_end_ps = 0;
  bool is_followed = false;  // Its stacks keep this thread's own self times.
  LongCall last_long_call;
  bool drives_job = false;  // It is the main thread, runs steps, or issues collectives.
  bool takes_part = false;  // It runs steps or issues collectives.

  // A call cannot be taken out of a node's percentiles again. So while a thread may turn out to be
  // idle, its calls are held here, and only their self times are in the code tree.
  bool holds_calls = true;
  std::vector<HeldCall> held_calls;
  const LineInfo* line = nullptr;  // For its id and name.
  ThreadSamples samples;
  std::vector<SampleRow> rows;
  LongestCalls long_calls;
  analysis::ThreadHabits habits;
};

class Attribution {
 public:
  // The nodes that were open on the host when a kernel was launched, or a forward op ran.
  struct Origin {
    NodeId scope = kRoot;
    NodeId code = kRoot;
    NodeId op = kRoot;
    bool is_graph = false;
    bool is_in_step = false;
  };

  Attribution(Profile& profile, EventDecoder& decoder);

  void AddFrame(Thread& thread, const DecodedEvent& frame, NameId label);
  // With `is_op`, it counts as an operator whatever its name.
  void AddScope(Thread& thread, const DecodedEvent& scope, const NameTraits& traits, bool is_op,
                bool is_in_step);
  void AddRange(const DecodedEvent& range);
  // Null if the launch of this device event has not been seen.
  const Origin* LaunchOf(const DecodedEvent& event) const {
    return event.Has(kCorrelationField) ? launches_.Find(event.Bits(kCorrelationField)) : nullptr;
  }
  // `launch` is LaunchOf(event), and `is_imported` says that it is from another tool's XPlane.
  // Returns its node in Profile::kernels.
  NodeId AddDeviceEvent(const DecodedEvent& event, const Origin* launch, bool is_imported);
  void FinishProcess();

 private:
  // The latest origins in bounded memory, by an id that counts up. A new id replaces the one that
  // is kPages * kPageSize before it. Pages are made as they are needed, since most processes need
  // few.
  template <typename Value>
  class RecentOrigins {
   public:
    [[gnu::always_inline]] Value& Put(uint64_t id) {
      std::unique_ptr<Page>& page = pages_[id / kPageSize % kPages];
      if (page == nullptr) [[unlikely]] {
        page = std::make_unique<Page>();
      }
      Slot& slot = (*page)[id % kPageSize];
      __builtin_prefetch(&(*page)[(id + kSlotsAhead) % kPageSize]);
      slot.id = id;
      slot.generation = generation_;
      return slot.origin;
    }
    const Value* Find(uint64_t id) const {
      const Page* page = pages_[id / kPageSize % kPages].get();
      if (page == nullptr) return nullptr;
      const Slot& slot = (*page)[id % kPageSize];
      return slot.id == id && slot.generation == generation_ ? &slot.origin : nullptr;
    }
    void Clear() { ++generation_; }

   private:
    static constexpr size_t kPages = 512;
    static constexpr size_t kPageSize = 1024;
    static constexpr size_t kSlotsAhead = 16;
    struct Slot {
      uint64_t id = 0;
      uint32_t generation = 0;
      Value origin{};
    };
    using Page = std::array<Slot, kPageSize>;

    std::array<std::unique_ptr<Page>, kPages> pages_;
    uint32_t generation_ = 1;
  };

  // What a device event says of itself.
  struct DeviceWork {
    int64_t ps = 0;
    NameId op_type = kNoName;
    NameId op_name = kNoName;  // Set if its name scopes are not on the host's stack.
    NameId xla_name = kNoName;
    NameId copy_name = kNoName;
    NodeId levels =
        kRoot;  // The scope that its `level N` stats name, in case its launch is missing.
  };

  void KeepLongCall(Thread& thread, const TimedCall& call);
  void HoldCall(Thread& thread, const HeldCall& call);
  void ReleaseCalls(Thread& thread);
  void LinkAutograd(Thread& thread, const DecodedEvent& op);
  void ChargeEarlyWork(uint64_t correlation, const Origin& launch);
  DeviceWork Describe(const DecodedEvent& event, bool is_imported);
  NodeId ScopeOfLevels(const DecodedEvent& event);
  void Charge(const DeviceWork& work, const Origin& launch);
  void ChargeUnlaunched();

  Profile& profile_;
  EventDecoder& decoder_;
  NameId no_op_;
  NameId no_scope_;
  NameId no_frame_;
  RecentOrigins<Origin> launches_;     // By correlation id.
  RecentOrigins<NodeId> forward_ops_;  // Their Python frames, by thread and sequence number.
  // A GPU's clock can put a kernel a little before its launch, so it waits here for that.
  absl::flat_hash_map<uint64_t, std::vector<DeviceWork>> unlaunched_;
  size_t unlaunched_count_ = 0;
  size_t held_count_ = 0;  // These two are of all threads of the process.
  size_t long_call_count_ = 0;
};

}  // namespace planetrace::report
