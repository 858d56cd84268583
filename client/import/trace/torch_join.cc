#include "client/import/trace/torch_join.h"

#include "client/import/trace/staged_stream.h"
#include "client/import/trace/torch_collective.h"
#include "client/import/trace/torch_frames.h"
#include "client/import/trace/torch_launches.h"
#include "client/import/trace/torch_step_writer.h"
#include "client/import/trace/torch_writer.h"
#include "proto/base/status.h"
#include "proto/xplane/annotation.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

// The GPU's clock can put a kernel before its own launch.
constexpr int64_t kMaxGpuLeadPs = int64_t{100'000'000} * 1000;

// Reads the host events and the device events side by side, so that each launch is read before its
// kernels, and not so long before them that it is forgotten.
class TorchJoiner {
 public:
  TorchJoiner(const TraceWindow& window, uint64_t correlation_offset,
              absl::FunctionRef<void(uint64_t)> advance, ImportedHost& output)
      : window_(window),
        trace_(*window.trace),
        correlation_offset_(correlation_offset),
        writer_(window, advance, output),
        steps_(window, output.process(), writer_),
        host_(window, /*on_device=*/false),
        devices_(window, /*on_device=*/true),
        groups_(window.rank, trace_.world_size) {}

  absl::Status Join() {
    next_host_ = host_.Next();
    while (const Item* event = devices_.Next()) RETURN_IF_ERROR(AddDeviceEvent(*event));
    while (next_host_ != nullptr) RETURN_IF_ERROR(AddNextHostEvent());
    RETURN_IF_ERROR(steps_.Finish());
    return writer_.Finish();
  }

 private:
  using Item = StagedStream::Item;
  using Target = TorchWriter::Target;

  absl::Status AddNextHostEvent() {
    RETURN_IF_ERROR(AddHostEvent(*next_host_));
    next_host_ = host_.Next();
    return absl::OkStatus();
  }

  absl::Status AddHostEvent(const Item& event) {
    if (event.placed->is_from_xla) return AddXlaEvent(event);
    const LineKind kind = event.track->line.kind;
    stats_.clear();
    if (kind == LineKind::kPython) return AddFrame(event);
    if (kind == LineKind::kOverhead && !IsWithinWork(event)) {
      writer_.Count(kProfilerMarksCount);
      return absl::OkStatus();
    }
    if (kind == LineKind::kSteps) {
      PrependOwnStats(event);
      return steps_.AddStep(event, stats_);
    }
    const bool is_scope =
        kind == LineKind::kTorch || kind == LineKind::kScopes || kind == LineKind::kNvtx;
    // This comes first, since it may look up another target.
    if (is_scope || kind == LineKind::kCudaApi) RETURN_IF_ERROR(steps_.AddContent(event));
    const Target& target = writer_.TargetOf(event, kind);
    if (is_scope) {
      launches_.AddScope(event, target.line.id);
      AddTorchThread(event);
    } else if (kind == LineKind::kCudaApi) {
      launches_.AddRuntimeCall(event, target.line.id, steps_.StepOf(event));
    }
    return Copy(target, event);
  }

  // CUPTI sets itself up before the job's first event, and empties its buffers after the last.
  bool IsWithinWork(const Item& event) const {
    const int64_t origin_ns = StagedStream::OriginNs(trace_);
    return window_.time_ns.empty() || (origin_ns + event.start_ps / 1000 >= window_.time_ns.min &&
                                       origin_ns + event.end_ps() / 1000 <= window_.time_ns.max);
  }

  absl::Status AddFrame(Item frame) {
    const size_t thread = frame.track->line.id == 0 ? frames_.IdleThreadOf(frame) : 0;
    const Target& target = writer_.TargetOf(frame, LineKind::kPython, thread);
    const int64_t end_ps = frames_.EndOf(frame, target.line.id,
                                         frame.group_origin_ps + frame.group->last_frame_end_ps);
    if (end_ps != frame.end_ps()) stats_.push_back({stat::kCut, StatValue::Text("caller's end")});
    frame.duration_ps = end_ps - frame.start_ps;
    return Copy(target, frame);
  }

  // Undoes XLA's conversion of an XPlane, which makes every stat text, shows the display name, and
  // leaves out the stat that marks a step.
  absl::Status AddXlaEvent(const Item& event) {
    absl::string_view name = event.name();
    stats_.clear();
    event.ForEachStat([&](const NamedStat& stat) {
      if (stat.key == "long_name" && stat.value.is_text()) {
        name = stat.value.text;
      } else {
        stats_.push_back(
            {stat.key, stat.value.is_text() ? ParseStatValue(stat.value.text) : stat.value});
      }
    });
    if (!event.placed->is_on_device && event.FindStat(stat::kStepNumber) &&
        !event.FindStat(stat::kCorrelationId) && !event.FindStat(stat::kIsRoot)) {
      stats_.push_back({stat::kIsRoot, StatValue::Int(1)});
    }
    return Write(writer_.TargetOf(event, LineKind::kImported), event, name);
  }

  // A backward op names the thread of its forward op by a number that the forward op does not carry
  // in a trace, so it is added here.
  void AddTorchThread(const Item& event) {
    if (!event.FindStat(stat::kSequenceNumber) || event.FindStat(stat::kForwardThread) ||
        event.FindStat(stat::kTorchThread)) {
      return;
    }
    const TracePid& pid = trace_.pids[event.group->pid];
    const auto known = pid.torch_threads.find(event.track->line.id);
    stats_.push_back({stat::kTorchThread,
                      StatValue::Int(known == pid.torch_threads.end() ? pid.default_torch_thread
                                                                      : known->second)});
  }

  absl::Status AddDeviceEvent(const Item& event) {
    if (event.placed->is_from_xla) return AddXlaEvent(event);
    const LineKind kind = DeviceLineKindOf(event);
    const std::optional<StatValue> id = event.FindStat(stat::kCorrelationId);
    const bool needs_launch = id && kind == LineKind::kStream;
    while (needs_launch && next_host_ != nullptr && !launches_.Knows(id->bits) &&
           next_host_->start_ps <= event.start_ps + kMaxGpuLeadPs) {
      RETURN_IF_ERROR(AddNextHostEvent());
    }
    stats_.clear();
    if (needs_launch && launches_.Knows(id->bits)) {
      launches_.Annotate(event, id->bits, stats_);
    } else if (needs_launch) {
      writer_.Count("device events with no known launch");
    }
    const Target& target = writer_.TargetOf(event, kind);
    const auto names_collective = [](const NamedStat& stat) {
      return stat.key == stat::kCollective;
    };
    const bool is_collective = event.FindStat(stat::kCollective) ||
                               std::any_of(stats_.begin(), stats_.end(), names_collective);
    if (kind != LineKind::kStream || !is_collective) return Copy(target, event);
    PrependOwnStats(event);
    groups_.Complete(stats_);
    return Write(target, event, event.name());
  }

  LineKind DeviceLineKindOf(const Item& event) {
    if (event.group->side == EventGroup::Side::kUnknown) return LineKind::kStream;
    if (event.group->side != EventGroup::Side::kLegacyDevice) return event.track->line.kind;
    // An operator's time on the GPU includes that of the operators inside it.
    int64_t& busy_until_ps =
        legacy_ends_ps_.try_emplace(event.placed->plane_id, INT64_MIN).first->second;
    if (event.end_ps() <= busy_until_ps && event.start_ps < busy_until_ps) return LineKind::kRanges;
    busy_until_ps = event.end_ps();
    return LineKind::kStream;
  }

  void PrependOwnStats(const Item& event) {
    const auto added = std::ssize(stats_);
    event.ForEachStat([&](NamedStat stat) {
      if (stat.key == stat::kCorrelationId) stat.value.bits += correlation_offset_;
      stats_.push_back(stat);
    });
    std::rotate(stats_.begin(), stats_.begin() + added, stats_.end());
  }

  // Writes the event with its own stats, and then those in `stats_`.
  absl::Status Copy(const Target& target, const Item& event) {
    if (correlation_offset_ == 0) return writer_.Copy(target, event, stats_);
    PrependOwnStats(event);
    return Write(target, event, event.name());
  }

  absl::Status Write(const Target& target, const Item& event, absl::string_view name) {
    return writer_.Write(target, event.start_ps, event.duration_ps, name, stats_);
  }

  const TraceWindow& window_;
  const StagedTrace& trace_;
  const uint64_t correlation_offset_;
  TorchWriter writer_;
  TorchStepWriter steps_;
  StagedStream host_;
  StagedStream devices_;
  TorchGroups groups_;
  const Item* next_host_ = nullptr;
  TorchFrames frames_;
  TorchLaunches launches_;
  std::map<int64_t, int64_t> legacy_ends_ps_;  // By device.
  std::vector<NamedStat> stats_;               // Of the event that is being written.
};

}  // namespace

absl::Status JoinTorchEvents(const TraceWindow& window, uint64_t correlation_offset,
                             absl::FunctionRef<void(uint64_t)> advance, ImportedHost& output) {
  const std::lock_guard lock(*window.trace->reading);
  RETURN_IF_ERROR(TorchJoiner(window, correlation_offset, advance, output).Join());
  const auto& warnings = window.trace->events.manifest().warnings();
  return warnings.empty() ? absl::OkStatus() : absl::DataLossError(warnings[0]);
}

}  // namespace planetrace
