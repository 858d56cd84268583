#pragma once

#include "tracer/agent/system.h"

namespace planetrace::agent {

// Keeps the agent's threads out of one of the job's libraries while the job forks or tears it down.
class Gate {
 public:
  // False if the gate stayed closed until `deadline_ms`.
  bool Enter(int64_t deadline_ms) {
    while (count_.WaitUntil([](uint32_t count) { return count < kCloser; }, deadline_ms)) {
      const uint32_t count = count_.Get();
      if (count < kCloser && count_.Replace(count, count + 1)) return true;
    }
    return false;
  }
  void Leave() { count_.Add(-1U); }

  // It stays closed until each Close has had its Reopen.
  void Close() { count_.Add(kCloser); }
  bool AwaitEmpty(int64_t deadline_ms) const {
    return count_.WaitUntil([](uint32_t count) { return count % kCloser == 0; }, deadline_ms);
  }
  void Reopen() { count_.Add(-kCloser); }
  void Reset() { count_.Set(0); }

 private:
  static constexpr uint32_t kCloser = 1 << 8;

  Watched<uint32_t> count_;  // Those who closed it, above those inside.
};

}  // namespace planetrace::agent
