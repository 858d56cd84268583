// Sends a loaded library's calls of its own exported functions to wrappers, as the loader would
// have done had the wrappers been preloaded under those names.
//
// A library calls an exported function through a pointer that the loader fills in: an entry of its
// global offset table, or of a vtable. Its relocations name the function of each such pointer. So
// this changes no code, and needs no knowledge of any object's layout.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// What a wrapper stands in front of. It is all zeros if the library lacks the function.
struct WrappedFunction {
  bool Contains(const void* address) const { return address >= code && address < code + size; }
  template <typename Function>
  Function* As() const {
    return reinterpret_cast<Function*>(address);
  }

  void* address;     // The one to call, which another preloaded library may have interposed.
  const char* code;  // The library's own definition.
  size_t size;
};

struct Redirection {
  // The start of the mangled name. It includes each parameter that the wrapper reads, so a function
  // whose signature has changed is left alone.
  std::string_view symbol;
  void* wrapper;
  WrappedFunction* wrapped;
  bool is_required;
};

enum class RedirectResult { kDone, kLacksRequiredCall, kReadOnly };

// Redirects all that the library has, or nothing. Every symbol starts with `common_prefix`. Call it
// before any thread can be in the first call of one of them, which lazy binding would undo.
RedirectResult RedirectCalls(void* library, std::string_view common_prefix,
                             std::span<const Redirection> redirections);

}  // namespace planetrace::agent

#pragma GCC visibility pop
