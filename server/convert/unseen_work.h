#pragma once

#include <optional>
#include <vector>

#include "absl/strings/string_view.h"
#include "server/convert/timeline.h"
#include "tracer/abi/gpu_records.h"

namespace planetrace {

// Finds out for how long one GPU ran work that was launched before CUPTI attached. CUPTI has no
// record of such work, but whatever is launched behind it has to wait:
//
//   host       attach   launch k
//   stream     ?????????????????????????????[ k ]
//
// So if a stream's first traced work starts long after its launch, while no traced work is running
// on that GPU, the stream was busy until then. A long synchronization with no traced work before
// its end says the same.
class UnseenWork {
 public:
  // In any order. `launched_ns` is when the launch call returned.
  void Add(const abi::GpuActivity& work, absl::string_view name, Span span, int64_t launched_ns);

  struct Backlog {
    uint32_t stream;  // 0 if it is unknown.
    int64_t end_ns;
  };
  std::optional<Backlog> Find() const;

 private:
  struct Evidence {
    int64_t start_ns;  // For a synchronization, when it returned.
    int64_t end_ns;
    int64_t launched_ns;
    uint32_t stream;
    enum : uint8_t { kWork, kWait, kWaitForAll } kind;

    bool operator<(const Evidence& other) const { return start_ns < other.start_ns; }
  };

  std::vector<Evidence> earliest_;  // A heap, with the latest of them on top.
};

}  // namespace planetrace
