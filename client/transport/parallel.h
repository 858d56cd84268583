#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <thread>
#include <vector>

namespace planetrace {

// Calls `body` with each index below `count`. It is meant for calls that wait on the network, so it
// uses far more threads than there are cores.
inline void ForEachInParallel(size_t count, const std::function<void(size_t)>& body) {
  constexpr size_t kMaxThreads = 1024;
  std::atomic<size_t> next = 0;
  std::vector<std::thread> threads(std::min(count, kMaxThreads));
  for (std::thread& thread : threads) {
    thread = std::thread([&] {
      for (size_t index = next++; index < count; index = next++) body(index);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace planetrace
