#pragma once

#include "absl/container/flat_hash_map.h"
#include "client/import/flight/data_tree.h"
#include "client/import/flight/flight_dump.h"

namespace planetrace {

// By PyTorch's text for them. All dumps share it, since each may list every rank of the job.
using FlightMemberLists = absl::flat_hash_map<std::string, std::shared_ptr<const FlightMembers>>;

// Reads the groups, statuses and entries of any version of the format, as they are written. An
// error's message continues the words "FILE is".
absl::StatusOr<FlightDump> ReadFlightDump(const DataTree& tree, FlightMemberLists& lists);

}  // namespace planetrace
