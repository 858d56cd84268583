#include "client/import/nsight/nsight_nvtx.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "client/import/nsight/nsight_payloads.h"
#include "client/import/nsight/nsight_steps.h"
#include "client/import/torch_names.h"
#include "proto/base/status.h"
#include "proto/xplane/annotation.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

// From the export's ENUM_NSYS_EVENT_TYPE. The other types name things, and are no events.
enum NvtxEventType : int64_t {
  kNvtxMark = 34,
  kNvtxPush = 35,  // This and the next are ranges that never ended.
  kNvtxStart = 37,
  kNvtxPushPop = 59,
  kNvtxStartEnd = 60,
  kNvtxtMark = 65,  // These three were read from a text file.
  kNvtxtPushPop = 70,
  kNvtxtStartEnd = 71,
};

constexpr size_t kMaxOpenNvtxBytes = 8 << 20;

bool IsBackwardNode(absl::string_view name) {
  if (absl::StartsWith(name, "autograd::engine::evaluate_function")) return true;
  while (!name.empty() && absl::ascii_isdigit(name.back())) name.remove_suffix(1);
  return absl::EndsWith(name, "Backward");
}

// PyTorch's emit_nvtx() writes "aten::mm, seq = 5, op_id = 9, sizes = [[2, 3], [3, 4]]", so that no
// two names are alike. If `name` has that form, this shortens it to the operator's own.
bool ReadTorchOperator(absl::string_view& name, std::vector<NamedStat>& stats) {
  constexpr absl::string_view kSequence = ", seq = ";
  constexpr absl::string_view kSizes = ", sizes = ";
  const size_t sequence_at = name.find(kSequence);
  const size_t sizes_at = name.find(kSizes);
  const size_t end = std::min({sequence_at, sizes_at, name.find(", op_id = ")});
  if (end == absl::string_view::npos) return false;
  const absl::string_view whole = std::exchange(name, name.substr(0, end));
  if (sequence_at != absl::string_view::npos) {
    const absl::string_view rest = whole.substr(sequence_at + kSequence.size());
    if (int64_t number = 0; absl::SimpleAtoi(rest.substr(0, rest.find(',')), &number)) {
      stats.push_back({stat::kSequenceNumber, StatValue::Int(number)});
      // The name does not say on which thread the forward pass ran, so all are taken as one.
      if (IsBackwardNode(name)) stats.push_back({stat::kForwardThread, StatValue::Int(1)});
    }
  }
  if (sizes_at != absl::string_view::npos) {
    const absl::string_view rest = whole.substr(sizes_at + kSizes.size());
    stats.push_back({"sizes", StatValue::Text(rest.substr(0, rest.find(", input_op_ids")))});
  }
  return true;
}

class NvtxStager {
 public:
  explicit NvtxStager(NsightTrace& trace) : trace_(trace), payloads_(trace.file()) {}

  absl::Status Stage() {
    RETURN_IF_ERROR(trace_.ReadEvents({"NVTX_EVENTS",
                                       {"eventType", "globalTid", "text", "binaryData", "jsonText"},
                                       {"textId", "jsonTextId"}},
                                      [&](const SqliteRow& row) { return Add(row); }));
    const int64_t latest_ns = trace_.LatestNs();
    for (const OpenRange& range : open_) {
      stats_ = {{stat::kCut, StatValue::Text("stop")}};
      RETURN_IF_ERROR(
          Write(range.place, range.start_ns, std::max(latest_ns, range.start_ns), range.name));
    }
    return steps_.Write(trace_);
  }

 private:
  struct OpenRange {
    TracePlace place;
    int64_t start_ns = 0;
    std::string name;
  };

  absl::Status Add(const SqliteRow& row) {
    const int64_t type = row.Integer("eventType").value_or(kNvtxPushPop);
    const bool is_mark = type == kNvtxMark || type == kNvtxtMark;
    const bool nests =
        is_mark || type == kNvtxPushPop || type == kNvtxtPushPop || type == kNvtxPush;
    if (!nests && type != kNvtxStartEnd && type != kNvtxtStartEnd && type != kNvtxStart) {
      ++trace_.trace().counts["NVTX records that name things"];
      return absl::OkStatus();
    }
    const std::optional<int64_t> thread = row.Integer("globalTid");
    const std::optional<int> process = trace_.ProcessOf(thread);
    if (!process) return absl::OkStatus();
    const TracePlace place{.pid = *process,
                           .line = LowNsightId(thread.value_or(0)),
                           .kind = nests ? LineKind::kNvtx : LineKind::kRanges};
    absl::string_view name = row.Text("text");
    if (name.empty()) name = row.Text("textId");
    if (name.empty()) name = "(unnamed range)";
    const std::optional<int64_t> start_ns = row.Integer("start");
    const std::optional<int64_t> end_ns = is_mark ? start_ns : row.Integer("end");
    if (!start_ns) {
      ++trace_.trace().untimed_events;
      return absl::OkStatus();
    }
    // Old exports have 0 in place of null.
    if (!end_ns || (end_ns == 0 && start_ns > 0)) {
      open_bytes_ += sizeof(OpenRange) + name.size();
      if (open_bytes_ > kMaxOpenNvtxBytes) {
        ++trace_.trace().excess_events;
      } else {
        open_.push_back({place, *start_ns, std::string(name)});
      }
      return absl::OkStatus();
    }
    stats_.clear();
    if (absl::StartsWith(name, "nccl")) AddNcclArguments(row, *process, name);
    return Write(place, *start_ns, *end_ns, name);
  }

  void AddNcclArguments(const SqliteRow& row, int process, absl::string_view name) {
    const absl::string_view json = row.Text("jsonText");
    const NcclArguments arguments =
        payloads_.Read(row.Text("binaryData"), json.empty() ? row.Text("jsonTextId") : json);
    const int64_t rank = arguments.rank.value_or(-1);
    const int64_t size = arguments.size.value_or(0);
    if (rank >= 0 && rank < size && size <= kMaxTorchRanks) {
      NcclPlace& place = trace_.nccl_places()[process];
      if (size > place.size) place = {static_cast<int32_t>(rank), static_cast<int32_t>(size)};
    }
    if (!arguments.communicator || !arguments.bytes) return;
    stats_.push_back({stat::kCommunicator, StatValue::Int(*arguments.communicator)});
    // For the other collectives NCCL gives one member's share, and the stat is of the whole buffer.
    const bool is_whole = name == "ncclAllReduce" || name == "ncclBroadcast" ||
                          name == "ncclReduce" || name == "ncclSend" || name == "ncclRecv";
    stats_.push_back(
        {is_whole ? stat::kCollectiveBytes : "bytes_of_member", StatValue::Int(*arguments.bytes)});
    if (arguments.peer) stats_.push_back({kPeerStatName, StatValue::Int(*arguments.peer)});
  }

  absl::Status Write(TracePlace place, int64_t start_ns, int64_t end_ns, absl::string_view name) {
    const bool is_cut = !stats_.empty() && stats_[0].key == stat::kCut;
    if (place.kind == LineKind::kNvtx && ReadTorchOperator(name, stats_)) {
      place.kind = LineKind::kTorch;
    }
    name = ParseAnnotation(name, stats_);
    const bool marks_step = std::any_of(stats_.begin(), stats_.end(), [](const NamedStat& stat) {
      return stat.key == stat::kStepNumber && stat.value.is_integer();
    });
    if (marks_step) {
      place.kind = LineKind::kSteps;
      stats_.push_back({stat::kIsRoot, StatValue::Int(1)});
      steps_.NoteMarker(place.pid);
    } else if (!is_cut && !absl::StartsWith(name, "aten::")) {
      steps_.Add(place, start_ns, end_ns, name);
    }
    return trace_.Write(place, start_ns, end_ns, name, stats_);
  }

  NsightTrace& trace_;
  NcclPayloads payloads_;
  NsightSteps steps_;
  std::vector<OpenRange> open_;
  size_t open_bytes_ = 0;
  std::vector<NamedStat> stats_;
};

}  // namespace

absl::Status StageNsightNvtx(NsightTrace& trace) { return NvtxStager(trace).Stage(); }

}  // namespace planetrace
