// A JSON trace or an Nsight Systems export between its two passes.
//
// The first pass cannot know which process an event belongs to, nor always whether it ran on a
// device: the names of pids may come last. So it stores events in groups, each of which will be
// treated alike, and keeps in memory only what is needed to place each group.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "client/import/trace/trace_json.h"
#include "client/session/session.h"

namespace planetrace {

// Threads whose tid is no number get line ids from here on.
inline constexpr int64_t kFirstSpareLine = int64_t{1} << 30;
// Of threads, and of flows that teach thread numbers.
inline constexpr size_t kMaxTraceTableSize = 1 << 18;

// A trace's chunks are this share of a capture's. Several traces are imported at once, and smaller
// chunks take less memory, and less time to fault it in.
inline constexpr double kTraceChunkShare = 0.125;

// The tally of the profiler's own spans and marks, which are not the job's time and are left out.
inline constexpr char kProfilerMarksCount[] = "marks of the profiler itself";

struct IntegerRange {
  int64_t min = INT64_MAX;
  int64_t max = INT64_MIN;

  bool empty() const { return min > max; }
  bool Overlaps(const IntegerRange& other) const {
    return !empty() && !other.empty() && min <= other.max && other.min <= max;
  }
  bool Follows(const IntegerRange& other) const {
    return !empty() && !other.empty() && min > other.max;
  }
  void Add(int64_t value) { Add({value, value}); }
  void Add(const IntegerRange& other) {
    *this = {std::min(min, other.min), std::max(max, other.max)};
  }
};

// One "pid" of a trace: a process, a device, or only a heading in the viewer.
struct TracePid {
  std::string text;
  // A tool that merges ranks writes "[TP03] 41". The prefix is then "TP03", and the number 41.
  std::string prefix;
  std::optional<int64_t> number;
  std::string name;
  std::string labels;
  absl::flat_hash_map<int64_t, std::string> thread_names;  // By line id.
  // The number by which backward ops name a thread, by line id; and that of all other threads.
  absl::flat_hash_map<int64_t, int64_t> torch_threads;
  int64_t default_torch_thread = 0;
};

struct EventGroup {
  enum class Side {
    kHost,
    kUnknown,  // Its category says nothing, so the name of its pid decides.
    kDevice,
    kLegacyDevice,  // Whole operators, which nest, in place of kernels.
  };
  static constexpr int kNoPid = -1;

  int pid = 0;  // An index into StagedTrace::pids.
  Side side = Side::kHost;
  int64_t device = 0;
  // The pid of the operators or launches that came last before these events in the file.
  int preceding_pid = kNoPid;
  int era = 0;

  int64_t origin_ns = 0;  // The time in the trace from which its staged events count.
  bool is_dropped = false;
  uint64_t events = 0;
  uint64_t operators = 0;
  uint64_t calls = 0;  // To a device's runtime.
  uint64_t frames = 0;
  uint64_t spans = 0;    // Any events that last.
  IntegerRange time_ns;  // In the trace's time. The profiler's own overhead is left out.
  int64_t last_frame_end_ps = INT64_MIN;  // From the origin.
  IntegerRange correlations;
  IntegerRange sequence_numbers;
  IntegerRange steps;
};

struct StagedTrace {
  // The events of groups[i] are those of process i + 1.
  Session events;
  // Held while they are read, since a reader may add to their warnings.
  std::unique_ptr<std::mutex> reading = std::make_unique<std::mutex>();
  std::vector<EventGroup> groups;
  std::vector<TracePid> pids;
  // Whether each process's events lie together in the file, as when traces are simply joined.
  bool is_concatenated = true;
  int64_t origin_ns = 0;  // Near all groups that are not dropped.

  std::filesystem::path path;
  int64_t base_ns = 0;  // Added to the trace's times, it gives calendar time.
  std::string host_name;
  int32_t rank = -1;
  int32_t world_size = 0;
  std::string process_groups;
  std::map<std::string, std::string> job_variables;
  std::map<int64_t, Chunk> device_descriptions;  // Each has only plane stats.

  uint64_t broken_events = 0;
  uint64_t untimed_events = 0;
  uint64_t excess_events = 0;  // Past a limit on pids, threads or open events.
  uint64_t events_with_lost_arguments = 0;
  std::map<std::string, uint64_t> counts;
  TraceFaults faults;
  std::string damage;  // Why the reading of its file ended early, if not at the file's end.
  std::vector<std::string> notes;
  std::string shortfalls;  // Of the capture that it was exported from.
};

}  // namespace planetrace
