// A simulated job, as the operations of each rank.
//
// A rank has lanes: its main thread, its compute stream, and one for each communicator. A lane runs
// its operations in order. One starts when those that it is `after` have ended, and a collective
// ends when all its members have started it, plus the transfer:
//
//   rank 0   host     launch launch wait................
//            compute         gemm-----
//            group 0                  all-reduce........     It waits for rank 1,
//   rank 1   compute         gemm--------------
//            group 0                           all-reduce    and both end together.
//
// What can never end, such as a collective that a member does not enter, keeps the time kNever. So
// a hang spreads as it would in a real job.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace planetrace::simulator {

inline constexpr int64_t kNever = INT64_MAX / 4;
inline constexpr int kNone = -1;
inline constexpr int kHostLane = 0;
inline constexpr int kComputeLane = 1;
inline constexpr int kMostLanes = 12;

// What an operation does.
enum class Work : uint8_t {
  // On the host.
  kLoad,
  kForward,
  kBackward,
  kOptimize,
  kSynchronize,
  kWaitForCollective,
  kWaitForTransfer,
  kWaitForGradients,
  kAugment,
  kYoungGc,
  kFullGc,
  kSnapshot,
  kDownload,
  kLog,
  // On the compute stream.
  kForwardKernel,
  kBackwardKernel,
  kExpertKernel,
  kOptimizerKernel,
  kStreamWait,
  // On a communicator's lane.
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kBroadcast,
  kAllToAll,
  kSend,
  kReceive,
  kSendAndReceive,
};

struct Operation {
  int64_t ns = 0;  // Of a collective, the transfer.
  int64_t start_ns = kNever;
  int64_t end_ns = kNever;
  // Earlier operations of its rank. The host starts at once, and waits for them inside the
  // operation. On any other lane the first is the launch.
  std::array<int32_t, 2> after = {kNone, kNone};
  int32_t next_in_lane = kNone;
  int32_t call = kNone;  // Indexes Rank::calls.
  int16_t step = 0;
  uint8_t lane = kHostLane;
  Work work = Work::kLoad;
  bool waits_for_core = false;
};

// A rank's part in a collective or a transfer.
struct Call {
  int64_t bytes = 0;
  int32_t meets_in = 0;  // The group whose members must all come: for a transfer, the two ends.
  int32_t meeting = 0;   // How many calls the rank has made there before.
  int32_t group = 0;     // The communicator that a recording shows.
  int32_t own_rank = 0;  // In that one, as `peer` is.
  int32_t peer = kNone;
  int32_t sequence = kNone;
  int32_t receive_sequence = kNone;  // Of kSendAndReceive.
};

// A step or a phase: from the start of one operation of the host to the end of another.
struct Span {
  absl::string_view name;
  int32_t first = 0;
  int32_t last = 0;
  int32_t number = 0;
};

struct Rank {
  std::vector<Operation> operations;
  std::vector<Call> calls;
  std::vector<Span> steps;
  std::vector<Span> phases;
  std::vector<int32_t> updates;  // The last work of each step.
  std::vector<int32_t> first_in_lane = std::vector<int32_t>(kMostLanes, kNone);
};

struct Group {
  std::vector<int> members;
  bool is_named = true;  // PyTorch gives no name or members for a pair's communicator.
  bool spans_hosts = false;
};

struct Job {
  std::vector<Rank> ranks;
  std::vector<Group> groups;
};

// Gives each operation its start and its end.
void Run(Job& job);

// When the last rank finished that step's work.
int64_t EndOfStep(const Job& job, int step);

}  // namespace planetrace::simulator
