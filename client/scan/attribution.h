// Charges events to the four trees: host time by nesting, device time through its launch, and
// backward work through its forward op.
#pragma once

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "client/scan/call_stack.h"
#include "proto/analysis/decoded_event.h"

namespace planetrace::report {

using analysis::DecodedEvent;
using analysis::EventDecoder;
using enum analysis::Field;

// The state of one host thread during the scan.
struct Thread {
  CallStack scopes;
  CallStack code;
  int64_t step_start_ps = 0;  // Of the last step that began on it.
  int64_t step_end_ps = 0;
  bool is_followed = false;  // Its stacks keep their own times.
  LongCall last_long_call;
  bool drives_job = false;  // It is the main thread, runs steps, or issues collectives.
};

class Attribution {
 public:
  // Where on the host something came from.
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
  // The latest origins by a number that counts up, in fixed memory.
  class Recent {
   public:
    void Put(uint64_t key, const Origin& origin) { slots_[key % kSize] = {key, era_, origin}; }
    const Origin* Find(uint64_t key) const {
      const Slot& slot = slots_[key % kSize];
      return slot.key == key && slot.era == era_ ? &slot.origin : nullptr;
    }
    void Clear() { ++era_; }

   private:
    static constexpr size_t kSize = 1 << 19;
    struct Slot {
      uint64_t key = 0;
      uint32_t era = 0;
      Origin origin;
    };
    std::vector<Slot> slots_ = std::vector<Slot>(kSize);
    uint32_t era_ = 1;
  };

  // What a device event says of itself.
  struct DeviceWork {
    int64_t ps = 0;
    NameId op_type = kNoName;
    NameId op_name = kNoName;  // Set if its name scopes are not on the host's stack.
    NameId xla_name = kNoName;
    NameId copy_name = kNoName;
    NodeId levels = kRoot;
  };

  void LinkAutograd(Thread& thread, const DecodedEvent& op);
  void AddLaunch(uint64_t correlation, const Origin& origin);
  DeviceWork Describe(const DecodedEvent& event, bool is_imported);
  NodeId ScopeOfLevels(const DecodedEvent& event);
  void Charge(const DeviceWork& work, const Origin& launch);
  void ChargeUnlaunched();

  Profile& profile_;
  EventDecoder& decoder_;
  NameId no_op_;
  NameId no_scope_;
  NameId no_frame_;
  Recent launches_;
  Recent forward_ops_;
  // Device clocks can put a kernel a little before its launch.
  absl::flat_hash_map<uint64_t, std::vector<DeviceWork>> unlaunched_;
  size_t unlaunched_count_ = 0;
};

}  // namespace planetrace::report
