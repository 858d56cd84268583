// Remembers the id of each Python function's name, so that a call need not spell the name out.
// All of it needs the GIL.
//
// A code object has slots for tools (co_extra), but using one makes CPython call every other tool's
// destructor for that object. Nor can the object's address be the key, since it is reused. So the
// key is what the name is made of, and the cache holds references that keep those two strings'
// addresses from being reused.
#pragma once

#include "tracer/python/interpreter.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

struct FunctionKey {
  static FunctionKey Of(const void* code) {
    return {FieldAt<PyObject*>(code, python.layout.code.file),
            FieldAt<PyObject*>(code, python.layout.code.name),
            FieldAt<int>(code, python.layout.code.first_line)};
  }
  bool operator==(const FunctionKey&) const = default;

  PyObject* file;
  PyObject* function;
  int first_line;
};

struct CachedFunction {
  FunctionKey key;
  uint64_t cache;  // As for Name::Cached.
};

inline constexpr int kFunctionCacheBits = 15;
extern CachedFunction cached_functions[1 << kFunctionCacheBits];

// Where a function usually is. Its other place is the neighbour, at this index ^ 1.
inline size_t FirstPlaceOf(const FunctionKey& key) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  const uint64_t mixed = reinterpret_cast<uint64_t>(key.file) * 3 +
                         reinterpret_cast<uint64_t>(key.function) + key.first_line;
  return mixed * kGoldenRatio >> (64 - kFunctionCacheBits);
}

// Finds the function or makes room for it. Null for one that must not be cached.
CachedFunction* CacheFunction(const FunctionKey& key);
void ForgetFunctions();

}  // namespace planetrace::agent

#pragma GCC visibility pop
