#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/session/session.h"
#include "proto/scan/profile.h"

namespace planetrace::report {

// The part of a session to report on. What is left empty selects everything.
struct Selection {
  std::vector<std::string> hosts;
  std::vector<std::pair<int, int>> ranks;  // First and last of each range.
  std::optional<absl::Duration> from;      // Since the capture began.
  std::optional<absl::Duration> to;
  bool idle_threads = false;  // Whether the code view counts the threads that only idle.
  // How many steps and collectives each process keeps. The default depends on how many there are.
  std::optional<size_t> max_kept;
};

// How a scan shares out its work: see batches.h.
struct Parallelism {
  size_t threads = 1;
  uint64_t min_batch_bytes = 1 << 20;  // Of stored chunks. This is about 300,000 events.
};

// Reads each selected event once, in bounded memory. It fails only if nothing fits the selection.
absl::StatusOr<std::unique_ptr<Profile>> Scan(Session& session, const Selection& selection = {});
// The same on that many threads, in place of one for each usable core.
absl::StatusOr<std::unique_ptr<Profile>> Scan(Session& session, const Selection& selection,
                                              const Parallelism& parallelism);

}  // namespace planetrace::report
