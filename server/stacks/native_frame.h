#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "server/stacks/resolved_frame.h"

namespace planetrace {

// What a piece of native code is to someone who looks for the cost of their own.
enum class CodeRole : uint8_t {
  kWork,             // Anything but the following.
  kPlumbing,         // It only passes a call on, as pybind11 and PyTorch's dispatcher do.
  kForeignCall,      // libffi, through which ctypes calls any function, even the C library's.
  kRuntime,          // The C and C++ libraries, the loader and allocators.
  kInterpreter,      // CPython with its own extension modules, and our agent.
  kThreadStart,      // The outermost frame of any whole stack, such as _start.
  kInterpreterLoop,  // One call of it runs the Python frames from one entry frame on.
};

struct NativeFrame {
  // Without a symbol, it is named "libz.so.1+0x4c70" after the start of the function. Where even
  // that is unknown, it is `library`.
  std::shared_ptr<const SampledFunction> function;
  std::shared_ptr<const SampledFunction> library;  // Stands for any code in its file.
  CodeRole role = CodeRole::kWork;
  bool has_symbol = false;
};

// An unwound abi::NativeStack.
struct NativeTrace {
  std::vector<NativeFrame> frames;  // The innermost first.
  bool is_whole = false;            // It reaches the start of the thread.
};

}  // namespace planetrace
