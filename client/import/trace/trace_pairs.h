// Joins the events that a trace splits into a begin and an end.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/numeric/int128.h"
#include "absl/status/status.h"
#include "client/import/trace/torch_category.h"

namespace planetrace {

// Where an event goes.
struct TracePlace {
  int pid = 0;  // Its index among the trace's pids.
  TraceCategory category = TraceCategory::kUnknown;
  std::optional<int64_t> device;
  int64_t line = 0;
  LineKind kind = LineKind::kScopes;
};

// A begin or an end, whose other half is a separate record of the trace.
struct TraceHalf {
  struct OwnedStat {
    std::string key;
    StatValue value;
    std::string text;
  };

  bool is_begin = false;
  // An end closes the latest open begin with the same key: that of the same name and pid if it is
  // asynchronous and there is one.
  std::string key;
  bool is_async = false;
  TracePlace place;
  absl::int128 time_ps = 0;
  std::string name;
  std::vector<OwnedStat> stats;
};

// The halves need not be in the order of time, as long as none is over 65,536 places out of it.
class TracePairs {
 public:
  // Gets a begin with the arguments of its end added. One that never ends has no `end_ps`.
  using Sink = std::function<absl::Status(const TraceHalf&, std::optional<absl::int128> end_ps)>;

  explicit TracePairs(Sink sink) : sink_(std::move(sink)) {}

  absl::Status Add(TraceHalf half);
  absl::Status Finish();

  uint64_t dropped() const { return dropped_; }  // Begins, while too many were open.
  uint64_t lone_ends() const { return lone_ends_; }

 private:
  absl::Status PairEarliest(size_t count);
  absl::Status End(TraceHalf& end);

  Sink sink_;
  std::vector<TraceHalf> waiting_;
  size_t waiting_bytes_ = 0;
  std::map<std::string, std::vector<TraceHalf>> open_;
  size_t open_bytes_ = 0;
  uint64_t dropped_ = 0;
  uint64_t lone_ends_ = 0;
};

}  // namespace planetrace
