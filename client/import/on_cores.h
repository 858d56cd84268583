#pragma once

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "proto/base/cores.h"

namespace planetrace {

// Calls `work` with each index below `count`, on several threads.
inline void ImportOnCores(size_t count, absl::FunctionRef<void(size_t)> work) {
  // Each import holds some chunks, so this bounds the memory.
  constexpr size_t kMaxThreads = 8;
  std::atomic<size_t> next = 0;
  const auto take_turns = [&] {
    for (size_t index = next++; index < count; index = next++) work(index);
  };
  const size_t wanted = std::min({count, kMaxThreads, static_cast<size_t>(UsableCores())});
  std::vector<std::thread> others;
  while (others.size() + 1 < wanted) others.emplace_back(take_turns);
  take_turns();
  for (std::thread& thread : others) thread.join();
}

}  // namespace planetrace
