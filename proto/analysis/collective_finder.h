// Lists a process's collectives, each once, though several tracers may have seen it.
#pragma once

#include <map>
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
  kIssued,   // By the tracer of torch.distributed, on a kCollectives line.
  kBackend,  // On the host, in a backend such as gloo, or in a scope with a sequence number. The
             // "gloo:" ranges among these count only if there are none of kIssued.
  kName,     // In a scope that is merely named like one. These count only if there are no others.
};

// Reads an event as a collective on that device.
Collective ReadCollective(EventDecoder& decoder, const DecodedEvent& event,
                          int32_t device = Collective::kOnHost);

// Its events may be added in any order.
class CollectiveFinder {
 public:
  // It lists at most `max_kept` of each source.
  // With `keeps_latest`, `has_more_collectives` is about earlier ones.
  explicit CollectiveFinder(size_t max_kept, bool keeps_latest = false);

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
  struct EnteredBefore {
    bool operator()(const OpenCollective& a, const OpenCollective& b) const {
      return a.entered_ps != b.entered_ps ? a.entered_ps < b.entered_ps : Before()(a, b);
    }
  };
  struct Source {
    static constexpr size_t kMaxOpen = 256;

    Earliest<Collective, Before> whole;
    Earliest<OpenCollective, EnteredBefore> open{kMaxOpen};
    // By communicator, name and peer.
    std::map<std::tuple<uint64_t, NameId, int32_t>, CollectiveSeries> series;
    bool has_any = false;
  };

  Source& SourceOf(CollectiveSource source) { return sources_[static_cast<size_t>(source)]; }

  // Adds what the event says of its communicator to `groups_`.
  void AddToGroup(const DecodedEvent& event, const Collective& collective);
  void AdvanceGroup(const Collective& collective, bool has_ended);
  static void AddToSeries(const Collective& collective, bool is_only_queued, Source& seen);

  // Returns the source's whole collectives, and puts the rest of what it knows into `summary`.
  static std::vector<Collective> Take(Source& seen, CollectiveSummary& summary);

  std::vector<Source> sources_;  // By CollectiveSource.
  Source gloo_ranges_;           // Those of kBackend that kIssued has too, if it has any.
  std::map<uint64_t, Group> groups_;
};

}  // namespace planetrace::analysis
