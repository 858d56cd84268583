#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/scan/renumber.h"
#include "proto/stream/host_streams.h"
#include "proto/xplane/time_base.h"

namespace planetrace::summary {
class HostSummary;
}

namespace planetrace::report {

// Takes the processes of one host's summary into a profile. It trusts nothing in the summary.
class SummaryReader {
 public:
  // The host's stream must have a summary. What the daemon warned of goes to `streams`.
  static absl::StatusOr<SummaryReader> Open(HostStreams& streams, int host, Profile& profile);
  SummaryReader(SummaryReader&&) noexcept;
  ~SummaryReader();

  // Fills in what a scan of its events would have, and tallies its faults. Of `process`, who it is
  // must be set already. It stays empty if the summary does not have it, or has given it before.
  void ReadProcess(uint32_t id, ProcessProfile& process);
  std::vector<MemorySeries> ReadCards() const;

 private:
  SummaryReader(std::unique_ptr<summary::HostSummary> summary, const TimeBase& time_base,
                int64_t zero_ps, Profile& profile);

  std::unique_ptr<summary::HostSummary> summary_;
  absl::flat_hash_map<uint32_t, int> index_of_id_;
  TimeBase time_base_;
  int64_t zero_ps_;  // The summary's zero on the profile's timeline, before drift is taken out.
  Profile& profile_;
  Renumbering renumbering_;
};

}  // namespace planetrace::report
