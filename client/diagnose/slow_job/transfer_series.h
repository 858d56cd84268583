// Sorts a job's transfers into series that should all take the same time.
#pragma once

#include <map>
#include <vector>

#include "client/diagnose/slow_job/mending.h"

namespace planetrace::report {

// The time of a smaller transfer between hosts' CPUs says more of their load than of the link.
inline constexpr int64_t kMinHostBytes = 1 << 20;

// Meetings that should all take the same time.
struct TransferKind {
  NameId name = kNoName;
  int64_t bytes = 0;
  size_t members = 0;
  size_t hosts = 0;

  auto operator<=>(const TransferKind&) const =
      default;  // NOLINT(modernize-use-nullptr): there is no 0.
};

// One group's meetings of one kind, in order. A folded graph has no meetings, so there the series
// has only the fastest transfer, which a slow link makes slow too.
struct Series {
  size_t count = 0;
  std::vector<int> meetings;
  std::vector<double> ns;
};

using SeriesByGroup = std::map<std::vector<int>, Series>;  // By the lanes, in order.

std::map<TransferKind, SeriesByGroup> SortTransfers(const Mending& mending);

// These two are for a folded graph. The first is over how many steps a lane's calls were counted.
double StepsWithCalls(const Mending& mending, int lane);
// What the transfers of a step take on the average lane, at their fastest.
double FoldedTransfersNs(const Mending& mending);

}  // namespace planetrace::report
