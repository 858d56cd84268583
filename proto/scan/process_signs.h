// What one process shows of the faults that need no other rank to compare it with.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "proto/scan/tree.h"

namespace planetrace::report {

// One function being compiled, through all of its compiler's stages.
struct Compilation : Interval {
  enum class Compiler : uint8_t { kTorch, kJax };

  int64_t busy_ps = 0;  // Its length, less the time between its stages.
  Compiler compiler = Compiler::kTorch;
  NameId function = kNoName;  // Another tool's trace may not name it.
  NameId reason = kNoName;    // The guard that failed, where the compiler says.
};

// The use of one memory over time.
struct MemorySeries {
  struct Point {
    int64_t time_ps = 0;
    double mebibytes = 0;
  };

  std::string gpu;  // Like "GPU 3". Empty for the process's resident memory.
  std::string gpu_uuid;
  // False for a card of which it is known only that some captured process of the host uses it.
  bool is_own = true;
  double limit_mebibytes = 0;  // 0 if it is not known.
  // In the order of time. Of a long recording, each is the lowest of several samples in a row.
  std::vector<Point> points;
};

// What a host thread can be doing while its GPUs have nothing to run.
enum class HostWork : uint8_t {
  kLoading,
  kCollectingGarbage,
  kCompiling,
  kSynchronizing,
  kAllocating,
  kLaunching,  // In a framework's operator, or in any other call of the GPU's runtime.
  kOwnCode,
  kAhead,  // Anything, since it had launched the next work before the GPU ran dry.
};
inline constexpr size_t kHostWorkCount = 8;

struct IdleTime {
  HostWork work = HostWork::kOwnCode;
  bool is_frame = false;  // `node` is in Profile::code, and else in Profile::scopes.
  NodeId node = kRoot;    // kRoot if the place is not known.
  int64_t ps = 0;
};

struct ProcessSigns {
  std::vector<Compilation> compilations;  // By start.
  // The start of the first that did not fit into the list.
  int64_t compilations_until_ps = INT64_MAX;
  std::vector<MemorySeries> memory;
  // The training time in which none of its GPUs worked, as far as anything shows what the host did.
  std::vector<IdleTime> idle_times;
  bool idle_code_is_sampled = false;
};

}  // namespace planetrace::report
