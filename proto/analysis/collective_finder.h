// Lists a process's collectives, each once, though several tracers may have seen it.
#pragma once

#include <tuple>
#include <vector>

#include "proto/analysis/collective.h"
#include "proto/analysis/decoded_event.h"
#include "proto/analysis/earliest.h"

namespace planetrace::analysis {

// Where a collective was seen.
enum class CollectiveSource : uint8_t {
  kKernel,   // On a GPU.
  kPlugin,   // By NCCL's profiler plugin. These count only if no kernel was recorded.
  kBackend,  // On the host, in a backend such as gloo, or in a scope with a sequence number.
  kName,     // In a scope that is merely named like one. These count only if there are no others.
};

// Reads an event as a collective on that device.
Collective ReadCollective(EventDecoder& decoder, const DecodedEvent& event,
                          int32_t device = Collective::kOnHost);

// Its events may be added in any order.
class CollectiveFinder {
 public:
  // It lists at most `max_kept` of each source.
  explicit CollectiveFinder(size_t max_kept);

  // The event must be selected.
  void Add(CollectiveSource source, EventDecoder& decoder, const DecodedEvent& event,
           int32_t device = Collective::kOnHost);

  CollectiveSummary Finish();

 private:
  struct Before {
    bool operator()(const Collective& a, const Collective& b) const {
      return std::tie(a.start_ps, b.end_ps, a.sequence, a.communicator, a.device, a.name) <
             std::tie(b.start_ps, a.end_ps, b.sequence, b.communicator, b.device, b.name);
    }
  };
  struct Source {
    Earliest<Collective, Before> whole;
    Collective unfinished;
    int64_t unfinished_members = 0;
  };

  // Returns the source's whole collectives, and puts the rest of what it knows into `summary`.
  std::vector<Collective> Take(CollectiveSource source, CollectiveSummary& summary);

  size_t max_kept_;
  std::vector<Source> sources_;  // By CollectiveSource.
};

}  // namespace planetrace::analysis
