#include "tracer/python/function_names.h"

#include <utility>

namespace planetrace::agent {

CachedFunction cached_functions[1 << kFunctionCacheBits];

namespace {

void Forget(CachedFunction& function) {
  const FunctionKey key = std::exchange(function, {}).key;
  python.decref(key.file);
  python.decref(key.function);
}

}  // namespace

CachedFunction* CacheFunction(const FunctionKey& key) {
  const size_t place = FirstPlaceOf(key);
  CachedFunction& first = cached_functions[place];
  CachedFunction& second = cached_functions[place ^ 1];
  if (first.key == key) return &first;
  if (second.key == key) return &second;
  // A subclass of str could have a finalizer, which the job would see run late.
  if (key.file->type != python.string_type || key.function->type != python.string_type) {
    return nullptr;
  }
  if (first.key.file != nullptr) {
    Forget(second);
    second = first;
  }
  python.incref(key.file);
  python.incref(key.function);
  first = {key, 0};
  return &first;
}

void ForgetFunctions() {
  for (CachedFunction& function : cached_functions) {
    if (function.key.file != nullptr) Forget(function);
  }
}

}  // namespace planetrace::agent
