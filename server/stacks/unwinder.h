// Unwinds a copy of a stack by call frame information.
//
// That fails where a frame is addressed by a register that is not known, as in a blocked thread
// whose code has frame pointers, and in code that has no such information: assembly, generated
// code, or a file that cannot be read. The stack is then searched for the frame's return address.
// Stacks are littered with those of calls that have returned, so a word counts only if it follows a
// call that could have led to the frame, and unwinding from it goes on without fault.
#pragma once

#include <optional>
#include <vector>

#include "absl/strings/string_view.h"
#include "server/stacks/address_space.h"
#include "server/stacks/native_frame.h"
#include "tracer/abi/native_stack.h"

namespace planetrace {

struct StackCopy {
  // From a sample's `native_bytes`. Empty if they are malformed.
  static std::optional<StackCopy> Parse(absl::string_view bytes);

  abi::NativeStack head;
  std::vector<abi::StackWord> words;
};

NativeTrace Unwind(const AddressSpace& space, const StackCopy& stack);

}  // namespace planetrace
