// All that one host's daemon could ever send, encoded before the first client comes.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "proto/profiler.pb.h"
#include "tests/fleet/scenario.h"
#include "tests/fleet/stored_frame.h"

namespace planetrace::fleet {

// Times in a record pass at the rate of its host's clock, and this is the job's present.
inline constexpr int64_t kPresentNs = 1'000'000'000'000'000;

struct ProcessRecord {
  v1::Process process;
  v1::Progress progress;              // At the present.
  std::vector<StoredFrame> past;      // What had ended by then.
  std::vector<StoredFrame> open;      // What had not, cut there.
  std::vector<StoredFrame> future;    // What ends later.
  std::vector<StoredFrame> stacks;    // One sample of each thread.
  std::vector<int64_t> step_ends_ns;  // Of the future.
};

struct HostRecord {
  std::vector<ProcessRecord> processes;
  int64_t history_ns = 0;  // How far it reaches, back and ahead.
  int64_t future_ns = 0;
};

// `drift` is that of its clock.
absl::StatusOr<HostRecord> RecordHost(const Scenario& scenario, int index, double drift);

// Moves the times of its exit, if it has one.
void ShiftExit(v1::Process& process, int64_t shift_ns);

}  // namespace planetrace::fleet
