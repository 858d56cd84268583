#pragma once

#include <map>
#include <span>
#include <tuple>

#include "proto/scan/renumber.h"
#include "proto/summary.pb.h"

namespace planetrace::report {

// Puts processes of one profile into a HostSummary. SummaryReader does the reverse.
class SummaryWriter {
 public:
  // `zero_ns` is the start of the profile's timeline, on the host's clock.
  SummaryWriter(const Profile& profile, int64_t zero_ns);

  // `faults` are those of this process alone.
  void AddProcess(uint32_t id, ProcessProfile process, const FaultTally& faults);
  void AddCards(std::span<const MemorySeries> cards);

  summary::HostSummary& summary() { return summary_; }

 private:
  using Numbers = absl::flat_hash_map<uint32_t, uint32_t>;  // From the profile's to the summary's.

  NameId NumberOfName(NameId name);
  NodeId NumberOfNode(const Tree& tree, NodeId node, Numbers& numbers, summary::Paths& paths);
  StackId NumberOfStack(StackId stack);
  template <typename Range, typename Projection = std::identity>
  void WriteCalls(const Range& range, summary::Calls& calls, Projection call_of = {});
  void WriteCollectives(const ProcessProfile& process, summary::Collectives& out);

  const Profile& profile_;
  summary::HostSummary summary_;
  Numbers names_;
  Numbers code_;
  Numbers scopes_;
  Numbers kernels_;
  Numbers stacks_;
  std::map<std::tuple<uint64_t, NameId, int, NameId, NameId, NameId, int>, uint32_t> call_kinds_;
};

}  // namespace planetrace::report
