#include "client/export/timeline.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "client/session/fold_lines.h"
#include "proto/base/outcome.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

Category CategoryOfDeviceWork(absl::string_view name) {
  if (absl::StartsWithIgnoreCase(name, "Memcpy")) return Category::kGpuMemcpy;
  return absl::StartsWithIgnoreCase(name, "Memset") ? Category::kGpuMemset : Category::kKernel;
}

// The integer stats that link an event to others, in the order of kLinkKeys.
enum Link { kLaunchId, kProducerId, kProducerType, kConsumerId, kConsumerType, kIsRoot, kStep };
constexpr absl::string_view kLinkKeys[] = {
    stat::kCorrelationId, stat::kProducerId, stat::kProducerType, stat::kConsumerId,
    stat::kConsumerType,  stat::kIsRoot,     stat::kStepNumber};

// A shape's memo has a byte for the place of each link, and a top bit that says it is filled in.
constexpr uint64_t kFarPlace = 0xff;  // It does not fit, and is looked for each time.
uint64_t PlacesOfLinks(const Chunk& chunk, const Shape& shape) {
  uint64_t places = uint64_t{1} << 63;
  for (size_t link = 0; link < std::size(kLinkKeys); ++link) {
    places |= std::min<uint64_t>(FindInteger(chunk, shape, kLinkKeys[link]), kFarPlace)
              << (8 * link);
  }
  return places;
}

std::optional<StatValue> CounterValueOf(const Event& event) {
  std::optional<StatValue> sample;
  event.ForEachStat([&](const NamedStat& stat) {
    const bool is_number = stat.value.is_integer() || stat.value.kind == StatKind::kDouble;
    if (is_number && (!sample || stat.key == stat::kCounterValue)) sample = stat.value;
  });
  return sample;
}

// Flow ids of different types may be equal.
std::optional<uint64_t> TypedFlow(std::optional<uint64_t> id, uint64_t type) {
  constexpr uint64_t kTypeScatter = 0xd6e8feb86659fd93;
  return id ? std::optional(*id + (type + 1) * kTypeScatter) : std::nullopt;
}

}  // namespace

absl::StatusOr<std::vector<int>> HostsWithData(const Session& session) {
  std::vector<int> hosts;
  for (int i = 0; i < session.host_count(); ++i) {
    if (!session.stream(i).path.empty()) hosts.push_back(i);
  }
  if (!hosts.empty()) return hosts;
  return absl::NotFoundError(absl::StrCat("no host of ", session.name(), " has any data: ",
                                          absl::StrJoin(FoldLines(session.Shortfalls()), "; ")));
}

std::vector<std::string> CaveatsOf(const Session& session) {
  std::vector<std::string> caveats = session.Shortfalls();
  for (std::string& note : session.ImportNotes()) caveats.push_back(std::move(note));
  return caveats;
}

// A host that has no events may get no file, so every file answers for it.
FileShortfalls ShortfallsOfFile(const Session& session, const std::set<int>& hosts) {
  std::vector<std::string> lines = session.Shortfalls();
  if (lines.empty()) return {};
  std::set<std::string> other_subjects;
  for (int i = 0; i < session.host_count(); ++i) {
    const v1::Host& host = session.host(i);
    const std::vector<FrameLocation>& frames = session.stream(i).frames;
    const auto has_events = [](const FrameLocation& frame) {
      return frame.header.rows() > 0 && frame.header.process_id() != 0;
    };
    if (hosts.contains(i) || std::none_of(frames.begin(), frames.end(), has_events)) continue;
    other_subjects.insert(host.name());
    for (const v1::Process& process : host.processes()) {
      other_subjects.insert(absl::StrCat(host.name(), " ", ProcessLabel(process)));
    }
  }
  FileShortfalls shortfalls;
  for (std::string& line : lines) {
    const bool is_of_other = other_subjects.contains(line.substr(0, line.find(": ")));
    (is_of_other ? shortfalls.of_other_files : shortfalls.own).push_back(std::move(line));
  }
  return shortfalls;
}

std::vector<uint32_t> ProcessIdsOf(const v1::Host& host) {
  std::vector<uint32_t> ids = {0};
  for (const v1::Process& process : host.processes()) ids.push_back(process.id());
  std::sort(ids.begin(), ids.end());
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  return ids;
}

bool IsDevicePlane(const Plane& plane) { return absl::StartsWith(plane.name, "/device:"); }

bool IsDeviceWork(const Track& track) {
  return track.line.kind == LineKind::kStream ||
         (track.line.kind == LineKind::kImported && IsDevicePlane(*track.plane) &&
          absl::StartsWith(track.line.name, "Stream"));
}

std::string LineTitle(const Track& track) {
  const LineInfo& line = track.line;
  const std::string& name = line.display_name.empty() ? line.name : line.display_name;
  const std::string id = absl::StrCat(line.id);
  if (name.empty()) return "Thread " + id;
  constexpr int64_t kMaxThreadId = 1
                                   << 22;  // Larger ones are made up, and tell the reader nothing.
  const bool needs_id =
      !IsDevicePlane(*track.plane) && line.id < kMaxThreadId && !absl::StrContains(name, id);
  return needs_id ? absl::StrCat(name, " ", id) : name;
}

std::string ProcessTitle(const v1::Process& process) {
  if (process.pid() == 0 && process.rank() == kNoRank) return "process";
  return absl::StrCat(ProcessLabel(process), process.command().empty() ? "" : " ",
                      process.command());
}

size_t FindInteger(const Chunk& chunk, const Shape& shape, absl::string_view key) {
  for (size_t place = shape.size(); place > 0; --place) {
    const StatSlot& slot = shape[place - 1];
    if (StatValue{slot.kind}.is_integer() && chunk.strings[slot.key] == key) return place;
  }
  return 0;
}

TrackTraits::TrackTraits(const Track& track)
    : kind(track.line.kind),
      is_on_device(IsDevicePlane(*track.plane)),
      is_device_work(IsDeviceWork(track)),
      is_counter(kind == LineKind::kCounters ||
                 (kind == LineKind::kImported && track.line.name == kCounterLine)) {}

Category CategoryOf(const std::string& name, const TrackTraits& track, bool is_launch) {
  using enum Category;
  if (track.is_device_work) return CategoryOfDeviceWork(name);
  const LineKind kind = track.kind;
  if (kind == LineKind::kWaits) return kCudaSync;
  if (kind == LineKind::kMemory) return kMemory;
  if (kind == LineKind::kOverhead) return kOverhead;
  if (kind == LineKind::kFaults) return kFault;
  if (kind == LineKind::kNccl) return kNcclCollective;
  if (kind == LineKind::kCollectives) return kDistributedCollective;
  if (kind == LineKind::kPhases) return kStepPhase;
  if (kind == LineKind::kPauses) return kPause;
  if (track.is_on_device) return kGpuUserAnnotation;
  if (kind == LineKind::kCudaApi || is_launch) {
    const bool is_driver = absl::StartsWith(name, "cu") && absl::ascii_isupper(name[2]);
    return is_driver ? kCudaDriver : kCudaRuntime;
  }
  if (kind == LineKind::kPython) return kPythonFunction;
  if (kind == LineKind::kRanges) return kRange;
  if (kind == LineKind::kImported) return name[0] == '$' ? kPythonFunction : kCpuOp;
  const bool is_op = kind == LineKind::kTorch &&
                     (absl::StrContains(name, "::") || absl::StrContains(name, "Backward"));
  return is_op ? kCpuOp : kUserAnnotation;
}

absl::string_view NameOf(Category category) {
  static constexpr absl::string_view kCategoryNames[] = {
      "kernel",     "gpu_memcpy",     "gpu_memset",      "gpu_user_annotation",
      "cuda_sync",  "cuda_driver",    "cuda_runtime",    "memory",
      "overhead",   "fault",          "nccl_collective", "distributed_collective",
      "step_phase", "pause",          "python_function", "range",
      "cpu_op",     "user_annotation"};
  static_assert(std::size(kCategoryNames) == static_cast<size_t>(Category::kUserAnnotation) + 1);
  return kCategoryNames[static_cast<size_t>(category)];
}

EventLinks::EventLinks(const Event& event, const TrackTraits& track) {
  if (track.is_counter) sample = CounterValueOf(event);
  const Chunk& chunk = event.source->chunk;
  const Row& row = *event.row;
  uint64_t& memo = event.source->shape_memo[row.shape];
  if (memo == 0) memo = PlacesOfLinks(chunk, chunk.shapes[row.shape]);
  const uint64_t places = memo;
  const auto value_of = [&](Link link) __attribute__((always_inline)) {
    size_t place = places >> (8 * link) & 0xff;
    if (place == kFarPlace) place = FindInteger(chunk, chunk.shapes[row.shape], kLinkKeys[link]);
    return place == 0 ? std::nullopt : std::optional(chunk.values[row.values_at + place - 1]);
  };
  produces = TypedFlow(value_of(kProducerId), value_of(kProducerType).value_or(0));
  consumes = TypedFlow(value_of(kConsumerId), value_of(kConsumerType).value_or(0));
  if (!track.is_on_device && value_of(kIsRoot).value_or(0) != 0) step = value_of(kStep);
  const bool may_launch = !track.is_on_device &&
                          (track.kind == LineKind::kCudaApi || track.kind == LineKind::kImported);
  if (may_launch || track.is_device_work) launch_id = value_of(kLaunchId);
  is_launch = may_launch && launch_id;
}

}  // namespace planetrace
