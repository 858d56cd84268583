// One host of a session, as a session of its own. Its tables are made from this alone, so they are
// the same whether it is converted by itself or with the others.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/session/session.h"
#include "proto/analysis/interval.h"
#include "proto/xplane/time_base.h"

namespace planetrace::tables {

// The id under which a stream has what belongs to no process, such as a GPU's counters.
inline constexpr uint32_t kWholeHost = 0;

class HostSession : public Session {
 public:
  HostSession(const Session& session, int host_index);

  const v1::Host& record() const { return host(0); }
  bool HasOnlySummaryOf(uint32_t process_id) const {
    return process_id != kWholeHost && !HasEventsOf(0, process_id);
  }
  uint64_t RowsOf(uint32_t process_id) const;

  // In the order in which they were delivered. A chunk that cannot be read becomes a warning.
  // Returns how many of the process's events those that could be read hold.
  // The first of them are kept, so that a second pass over the same process need not decode them.
  uint64_t ForEachChunk(uint32_t process_id, absl::FunctionRef<void(const Chunk&)> visit);

  const TimeBase& time_base() const { return time_base_; }
  // Warns if some rows do not fit on the timeline.
  TimeBase::PlacedRun Place(const Run& run);
  analysis::Interval TimeOf(const TimeBase::PlacedRun& run, const Row& row) const {
    return {time_base_.WithoutDrift(run.line_ps + row.start_ps),
            time_base_.WithoutDrift(run.line_ps + row.end_ps())};
  }
  // A time on the timeline, in nanoseconds since 1970 on the common clock. Starts and ends are both
  // rounded down, so events that nest still do.
  int64_t ToNs(int64_t time_ps) const {
    return origin_ns_ + time_ps / 1000 - (time_ps % 1000 < 0 ? 1 : 0);
  }

 private:
  TimeBase time_base_{0};
  std::map<uint32_t, std::vector<const FrameLocation*>> frames_by_process_;
  uint32_t kept_process_ = kWholeHost;
  std::map<const FrameLocation*, Chunk> kept_;
  size_t decoded_bytes_ = 0;
};

}  // namespace planetrace::tables
