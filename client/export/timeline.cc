#include "client/export/timeline.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "client/session/fold_lines.h"
#include "proto/base/outcome.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

absl::string_view CategoryOfDeviceWork(absl::string_view name) {
  if (absl::StartsWithIgnoreCase(name, "Memcpy")) return "gpu_memcpy";
  return absl::StartsWithIgnoreCase(name, "Memset") ? "gpu_memset" : "kernel";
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

absl::string_view CategoryOf(const Event& event, bool is_launch) {
  const std::string& name = event.name();
  if (IsDeviceWork(*event.track)) return CategoryOfDeviceWork(name);
  const LineKind kind = event.track->line.kind;
  if (kind == LineKind::kWaits) return "cuda_sync";
  if (kind == LineKind::kMemory) return "memory";
  if (kind == LineKind::kOverhead) return "overhead";
  if (kind == LineKind::kFaults) return "fault";
  if (kind == LineKind::kNccl) return "nccl_collective";
  if (kind == LineKind::kCollectives) return "distributed_collective";
  if (kind == LineKind::kPhases) return "step_phase";
  if (kind == LineKind::kPauses) return "pause";
  if (IsDevicePlane(*event.track->plane)) return "gpu_user_annotation";
  if (kind == LineKind::kCudaApi || is_launch) {
    const bool is_driver = absl::StartsWith(name, "cu") && absl::ascii_isupper(name[2]);
    return is_driver ? "cuda_driver" : "cuda_runtime";
  }
  if (kind == LineKind::kPython) return "python_function";
  if (kind == LineKind::kRanges) return "range";
  if (kind == LineKind::kImported) return name[0] == '$' ? "python_function" : "cpu_op";
  const bool is_op = kind == LineKind::kTorch &&
                     (absl::StrContains(name, "::") || absl::StrContains(name, "Backward"));
  return is_op ? "cpu_op" : "user_annotation";
}

EventLinks::EventLinks(const Event& event) {
  const LineInfo& line = event.track->line;
  const bool is_counter = line.kind == LineKind::kCounters ||
                          (line.kind == LineKind::kImported && line.name == kCounterLine);
  uint64_t producer_type = 0;
  uint64_t consumer_type = 0;
  bool is_root = false;
  event.ForEachStat([&](const NamedStat& stat) {
    const StatValue& value = stat.value;
    if (is_counter && (value.is_integer() || value.kind == StatKind::kDouble) &&
        (!sample || stat.key == stat::kCounterValue)) {
      sample = value;
    }
    if (!value.is_integer()) return;
    if (stat.key == stat::kCorrelationId) launch_id = value.bits;
    if (stat.key == stat::kProducerId) produces = value.bits;
    if (stat.key == stat::kProducerType) producer_type = value.bits;
    if (stat.key == stat::kConsumerId) consumes = value.bits;
    if (stat.key == stat::kConsumerType) consumer_type = value.bits;
    if (stat.key == stat::kIsRoot) is_root = value.bits != 0;
    if (stat.key == stat::kStepNumber) step = value.AsInt();
  });
  produces = TypedFlow(produces, producer_type);
  consumes = TypedFlow(consumes, consumer_type);
  const bool is_on_device = IsDevicePlane(*event.track->plane);
  if (!is_root || is_on_device) step.reset();
  is_launch = launch_id && !is_on_device &&
              (line.kind == LineKind::kCudaApi || line.kind == LineKind::kImported);
  if (!is_launch && !IsDeviceWork(*event.track)) launch_id.reset();
}

}  // namespace planetrace
