#pragma once

#include <cstdint>
#include <optional>

#include "server/stacks/eh_frame.h"

namespace planetrace {

// How to get from a frame at one instruction to its caller's registers. It covers those of
// abi::NativeRegisters, which are all that compilers address frames with.
struct FrameRule {
  // `base + offset`, or the word at that address plus `addend`.
  struct Value {
    enum class Base : uint8_t { kNone, kCfa, kSp, kFp, kOther };

    Base base = Base::kNone;
    bool is_loaded = false;
    int32_t offset = 0;
    int32_t addend = 0;
  };

  Value cfa;  // The canonical frame address: the caller's stack pointer.
  Value return_address;
  Value fp;
  Value other;
  bool is_outermost = false;  // The function is where a thread begins.
  // Its return address is where a signal interrupted, and follows no call.
  bool is_signal_frame = false;
};

// Has libdw run the description's instructions up to `address`. Empty if they are malformed.
std::optional<FrameRule> FrameRuleAt(const FrameDescription& description, uint64_t address);

}  // namespace planetrace
