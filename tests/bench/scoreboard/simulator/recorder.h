// Makes the events and stack samples that a daemon would have of one simulated rank.
#pragma once

#include <cmath>

#include "absl/functional/function_ref.h"
#include "proto/session.pb.h"
#include "proto/xplane/chunk.h"
#include "tests/bench/scoreboard/simulator/job.h"
#include "tests/bench/scoreboard/simulator/plan.h"

namespace planetrace::simulator {

// The part of a rank's life that is recorded, in the simulation's time.
struct Window {
  static constexpr int64_t kHistoryFlushNs = 30'000'000'000;

  int64_t start_ns = 0;
  int64_t stop_ns = 0;
  int64_t host_start_ns = 0;  // What its host's clock read at the start.
  bool ends_by_exit = false;
  double drift = 0;  // Its host's clock runs faster by this share.
  // Up to this time it is recorded as a history is: no kernels, and a tenth of the samples. After
  // it, as a default capture is.
  int64_t history_until_ns = -kNever;
  int64_t flush_ns = kNever;  // After the history, chunks are closed this often.

  // The time since the start, by the host's clock.
  int64_t OnHost(int64_t ns) const {
    return ns - start_ns + std::llround(drift * static_cast<double>(ns - start_ns));
  }
  int64_t detail_from_ns() const { return std::max(start_ns, history_until_ns); }
  // Rows whose ends give the same number go into the same chunk.
  int64_t FlushOf(int64_t end_ns) const {
    return end_ns < history_until_ns ? -1 - (history_until_ns - end_ns) / kHistoryFlushNs
                                     : (end_ns - detail_from_ns()) / flush_ns;
  }
};

using ChunkSink = absl::FunctionRef<void(Chunk)>;

// It is also the id of the rank's main thread.
inline int PidOf(int rank) { return 4000 + rank % kRanksPerHost; }
// All but its id and what a capture counts.
v1::Process DescribeRank(const Plan& plan, int rank);

// Each gives the chunks of a plane in the order of their ends.
void RecordEvents(const Plan& plan, const Job& job, int rank, const Window& window, ChunkSink sink);
void RecordSamples(const Plan& plan, const Job& job, int rank, const Window& window,
                   ChunkSink sink);

}  // namespace planetrace::simulator
