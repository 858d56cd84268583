// Sums up one host's capture, so that a client can judge thousands of ranks without their events.
//
// The daemon runs the same scan as `report` does on each process, and sends the result. Steps,
// collectives, GPU time, compilations and memory arrive whole, to the microsecond, so findings name
// the same ranks as they would from the events. What each thread did is thinned: to say why a rank
// is at fault, the client asks for the events of that rank and of a few peers.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/stream/host_streams.h"

namespace planetrace {

// `streams` has one host. Returns frames: the summary, and then the host's faults as events.
// It gives up between two processes once `is_cancelled`.
absl::StatusOr<std::string> Summarize(HostStreams& streams, const v1::SummaryOptions& options,
                                      absl::FunctionRef<bool()> is_cancelled);

}  // namespace planetrace
