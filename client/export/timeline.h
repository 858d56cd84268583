// What the exports to timeline viewers have in common.
#pragma once

#include <optional>
#include <queue>
#include <set>
#include <string>
#include <vector>

#include "client/session/session.h"
#include "proto/stream/event_stream.h"
#include "proto/xplane/folding.h"

namespace planetrace {

// The indexes of the hosts that gave anything. Fails, with their reasons, if none did.
absl::StatusOr<std::vector<int>> HostsWithData(const Session& session);

// The session's shortfalls and notes, for a viewer to show.
std::vector<std::string> CaveatsOf(const Session& session);

// The session's shortfalls, as a file with only some of its hosts tells them.
struct FileShortfalls {
  std::vector<std::string> own;  // These make the file partial when it is read again.
  std::vector<std::string> of_other_files;
};
FileShortfalls ShortfallsOfFile(const Session& session, const std::set<int>& hosts);

// The ids of a host's processes, after 0 for the host as a whole.
std::vector<uint32_t> ProcessIdsOf(const v1::Host& host);

bool IsDevicePlane(const Plane& plane);
// Kernels, copies and memsets.
bool IsDeviceWork(const Track& track);
// The best name so far, with the line's id in it.
std::string LineTitle(const Track& track);
// "rank 3 (pid 41) train.py".
std::string ProcessTitle(const v1::Process& process);

// Where the last integer stat with that key is in the shape, counted from 1. 0 if it has none.
size_t FindInteger(const Chunk& chunk, const Shape& shape, absl::string_view key);

// What all events of a track have in common.
struct TrackTraits {
  TrackTraits() = default;
  explicit TrackTraits(const Track& track);

  LineKind kind = LineKind::kImported;
  bool is_on_device = false;
  bool is_device_work = false;
  bool is_counter = false;
};

// Those of PyTorch's profiler, and a few more.
enum class Category : uint8_t {
  kKernel,
  kGpuMemcpy,
  kGpuMemset,
  kGpuUserAnnotation,
  kCudaSync,
  kCudaDriver,
  kCudaRuntime,
  kMemory,
  kOverhead,
  kFault,
  kNcclCollective,
  kDistributedCollective,
  kStepPhase,
  kPause,
  kPythonFunction,
  kRange,
  kCpuOp,
  kUserAnnotation,
};
Category CategoryOf(const std::string& name, const TrackTraits& track, bool is_launch);
absl::string_view NameOf(Category category);

// What a writer has worked out about an event's name and category. `work_out()` gives it, in 48
// bits, and it is cached in the type memos of the event's chunk.
template <typename WorkOut>
uint64_t MemoOfType(const Event& event, const TrackTraits& track, bool is_launch,
                    WorkOut&& work_out) {
  // The lines of a chunk share its types, so a memo says for which kind of use it holds.
  const uint64_t use = static_cast<uint64_t>(track.kind) << 3 | (track.is_device_work ? 4 : 0) |
                       (is_launch ? 2 : 0) | 1;
  uint64_t& memo = event.source->type_memo[event.row->type];
  if ((memo & 0xffff) != use) memo = work_out() << 16 | use;
  return memo >> 16;
}

inline constexpr absl::string_view kSampleCategory = "stack_sample";

// Hands a row of samples to the slicer of its line.
inline SampleSlicer::Change SliceSample(const Event& row, SampleSlicer& slicer) {
  return slicer.Add(row.source->chunk, row.source->stack_depths, *row.row, row.start_ps,
                    row.end_ps());
}

// What an event's stats say of its place on a timeline. Flow ids hold within one process.
struct EventLinks {
  // It uses the shape memos of the event's chunk.
  EventLinks(const Event& event, const TrackTraits& track);

  std::optional<uint64_t> launch_id;  // The same on a launch call and on its device events.
  std::optional<uint64_t> produces;
  std::optional<uint64_t> consumes;
  std::optional<StatValue> sample;  // If the event is a counter's.
  std::optional<int64_t> step;      // If the event is a step.
  bool is_launch = false;
};

// Calls `visit(Stat)` for the stats of the event's type and then for its own, except those that a
// viewer cannot show.
template <typename Visitor>
[[gnu::always_inline]] inline void ForEachShownStat(const Event& event, Visitor&& visit) {
  const auto show = [&](const Stat& stat) __attribute__((always_inline)) {
    if (stat.kind != StatKind::kBytes && stat.kind != StatKind::kNone &&
        stat.kind != StatKind::kOccurrences) {
      visit(stat);
    }
  };
  for (const Stat& stat : event.type().stats) show(stat);
  const Chunk& chunk = event.source->chunk;
  const uint64_t* value = chunk.values.data() + event.row->values_at;
  for (const StatSlot& slot : chunk.shapes[event.row->shape]) show({slot.key, slot.kind, *value++});
}

// Viewers drop an event that overlaps another on its row without nesting in it. This keeps those
// that nest on lane 0, and finds each of the others a further lane that is free.
class Lanes {
 public:
  // Events come by start, parents first. `on_end(time)` is called for each event of lane 0 that
  // has ended by then, innermost first.
  template <typename OnEnd>
  size_t Place(int64_t start, int64_t end, bool may_nest, OnEnd&& on_end) {
    EndUpTo(start, on_end);
    if (open_.empty() || (may_nest && end <= open_.back())) {
      if (end > start) open_.push_back(end);
      return 0;
    }
    size_t lane = further_.size() + 1;
    if (!further_.empty() && further_.top().first <= start) {
      lane = further_.top().second;
      further_.pop();
    }
    further_.emplace(end, lane);
    return lane;
  }

  template <typename OnEnd>
  void EndUpTo(int64_t time, OnEnd&& on_end) {
    for (; !open_.empty() && open_.back() <= time; open_.pop_back()) on_end(open_.back());
  }

 private:
  using BusyLane = std::pair<int64_t, size_t>;  // Until when, and which.
  std::vector<int64_t> open_;
  std::priority_queue<BusyLane, std::vector<BusyLane>, std::greater<>> further_;
};

}  // namespace planetrace
