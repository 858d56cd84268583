#include "client/import/torch_join.h"

#include "absl/strings/match.h"
#include "client/import/staged_stream.h"
#include "client/import/torch_collective.h"
#include "client/import/torch_frames.h"
#include "client/import/torch_steps.h"
#include "proto/base/recent_map.h"
#include "proto/base/status.h"
#include "proto/xplane/annotation.h"
#include "proto/xplane/op_name.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

// The driver's queues hold far fewer launches than this.
constexpr size_t kRememberedLaunches = 1 << 16;
// The GPU's clock can put a kernel before its own launch.
constexpr int64_t kMaxGpuLeadPs = int64_t{100'000'000} * 1000;
constexpr size_t kMaxLaunchLevels = 64;
constexpr uint64_t kEventsPerAdvance = 1 << 14;
// Stands for the id of a graph that the trace does not name. Readers take 0 for no graph at all.
constexpr int64_t kUnnamedGraphId = UINT32_MAX;

class TorchJoiner {
 public:
  TorchJoiner(const TraceWindow& window, uint64_t correlation_offset,
              absl::FunctionRef<void(uint64_t)> advance, ImportedHost& output)
      : window_(window),
        trace_(*window.trace),
        correlation_offset_(correlation_offset),
        advance_(advance),
        output_(output),
        host_(window, /*on_device=*/false),
        devices_(window, /*on_device=*/true) {
    for (size_t i = 0; i < kMaxLaunchLevels; ++i) {
      level_keys_.push_back(absl::StrCat(stat::kLevelPrefix, i));
    }
    if (window.steps.empty()) {
      const auto& counts = output.process().counts();
      const auto earlier = counts.find(kFoundStepsCount);
      found_steps_.emplace(earlier == counts.end() ? 0 : static_cast<int64_t>(earlier->second));
    }
  }

  absl::Status Join() {
    next_host_ = host_.Next();
    while (const Item* event = devices_.Next()) RETURN_IF_ERROR(AddDeviceEvent(*event));
    while (next_host_ != nullptr) RETURN_IF_ERROR(AddNextHostEvent());
    RETURN_IF_ERROR(FinishSteps());
    advance_(written_ % kEventsPerAdvance);
    return output_.Flush();
  }

 private:
  using Item = StagedStream::Item;

  struct Collective {
    std::string name;
    std::vector<NamedStat> numbers;
  };
  struct OpenScope {
    std::string name;
    int64_t end_ps = 0;
    std::shared_ptr<const Collective> collective;  // Its own, or that of a scope around it.
  };
  struct Launch {
    std::vector<std::string> levels;
    std::string innermost;
    std::optional<int64_t> step;
    bool is_of_graph = false;
    std::shared_ptr<const Collective> collective;
  };
  struct Target {
    ChunkBuilder* plane = nullptr;
    LineInfo line;
  };
  // A ProfilerStep waits to be written until it is known whether it is the last.
  struct HeldStep {
    Target target;
    int64_t start_ps = 0;
    int64_t duration_ps = 0;
    std::string name;
    std::vector<std::tuple<std::string, StatValue, std::string>> stats;  // Each with its text.
    bool is_cut = false;
  };

  absl::Status AddNextHostEvent() {
    RETURN_IF_ERROR(AddHostEvent(*next_host_));
    next_host_ = host_.Next();
    return absl::OkStatus();
  }

  absl::Status AddHostEvent(const Item& event) {
    if (event.placed->is_from_xla) return AddXlaEvent(event);
    const LineKind kind = event.track->line.kind;
    ReadStats(event);
    if (kind == LineKind::kPython) return AddFrame(event);
    if (kind == LineKind::kOverhead && !IsWithinWork(event)) {
      ++(*output_.process().mutable_counts())[kProfilerMarksCount];
      return absl::OkStatus();
    }
    const Target& target = TargetOf(event, kind);
    if (kind == LineKind::kSteps) {
      step_ = event.FindStat(stat::kStepNumber).value_or(StatValue()).AsInt();
      step_end_ps_ = event.end_ps();
      if (absl::StartsWith(event.name(), "ProfilerStep#")) return HoldStep(target, event);
    }
    if (kind == LineKind::kTorch || kind == LineKind::kScopes || kind == LineKind::kCudaApi) {
      RETURN_IF_ERROR(FollowSteps(event));
    }
    if (kind == LineKind::kTorch || kind == LineKind::kScopes) {
      OpenScopeOf(event, ScopesAt(event, target));
      AddTorchThread(event);
    }
    if (kind == LineKind::kCudaApi) RememberLaunch(event, ScopesAt(event, target));
    return Write(target, event, event.name());
  }

  absl::Status HoldStep(const Target& target, const Item& step) {
    RETURN_IF_ERROR(WriteHeldStep(/*is_shutdown=*/false));
    step_contents_.BeginStep(step.end_ps());
    HeldStep held{target, step.start_ps, step.duration_ps, step.name()};
    for (const NamedStat& stat : stats_)
      held.stats.emplace_back(stat.key, stat.value, stat.value.text);
    held.is_cut = step.FindStat(stat::kCut).has_value();
    held_step_ = std::move(held);
    return absl::OkStatus();
  }

  absl::Status WriteHeldStep(bool is_shutdown) {
    if (!held_step_) return absl::OkStatus();
    const HeldStep& held = *held_step_;
    std::vector<NamedStat> stats;
    stats.reserve(held.stats.size() + 1);
    for (const auto& [key, value, text] : held.stats)
      stats.push_back({key, {value.kind, value.bits, text}});
    if (is_shutdown && !held.is_cut) stats.push_back({stat::kCut, StatValue::Text("exit")});
    return Write(held.target, held.start_ps, held.duration_ps, held.name, stats);
  }

  absl::Status FollowSteps(const Item& event) {
    step_contents_.Add(event);
    if (!found_steps_) return absl::OkStatus();
    if (found_steps_->Add(event)) found_steps_target_ = TargetOf(event, LineKind::kSteps);
    return WriteFoundSteps(*found_steps_);
  }

  absl::Status WriteFoundSteps(OptimizerSteps& steps) {
    for (const OptimizerSteps::Step& step : steps.TakeEnded()) {
      std::vector<NamedStat> stats = {{stat::kIsRoot, StatValue::Int(1)},
                                      {stat::kStepNumber, StatValue::Int(step.number)}};
      if (step.cut != nullptr) stats.push_back({stat::kCut, StatValue::Text(step.cut)});
      ++(*output_.process().mutable_counts())[kFoundStepsCount];
      RETURN_IF_ERROR(
          Write(found_steps_target_, step.start_ps, step.end_ps - step.start_ps, "step", stats));
    }
    return absl::OkStatus();
  }

  absl::Status FinishSteps() {
    if (found_steps_ && !window_.time_ns.empty()) {
      found_steps_->Finish((window_.time_ns.max - StagedStream::OriginNs(trace_)) * 1000);
      return WriteFoundSteps(*found_steps_);
    }
    // In a file that is cut short, what the last step lacks may only be lost.
    return WriteHeldStep(!trace_.faults.is_cut && step_contents_.IsLatestUnfinished());
  }

  // CUPTI sets itself up before the job's first event, and empties its buffers after the last.
  bool IsWithinWork(const Item& event) const {
    const int64_t origin_ns = StagedStream::OriginNs(trace_);
    return window_.time_ns.empty() || (origin_ns + event.start_ps / 1000 >= window_.time_ns.min &&
                                       origin_ns + event.end_ps() / 1000 <= window_.time_ns.max);
  }

  absl::Status AddFrame(Item frame) {
    const size_t thread = frame.track->line.id == 0 ? frames_.IdleThreadOf(frame) : 0;
    const Target& target = TargetOf(frame, LineKind::kPython, thread);
    const int64_t end_ps = frames_.EndOf(frame, target.line.id,
                                         frame.group_origin_ps + frame.group->last_frame_end_ps);
    if (end_ps != frame.end_ps()) stats_.push_back({stat::kCut, StatValue::Text("caller's end")});
    frame.duration_ps = end_ps - frame.start_ps;
    return Write(target, frame, frame.name());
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
    return Write(TargetOf(event, LineKind::kImported), event, name);
  }

  std::vector<OpenScope>& ScopesAt(const Item& event, const Target& target) {
    std::vector<OpenScope>& scopes = scopes_[target.line.id];
    while (!scopes.empty() && scopes.back().end_ps <= event.start_ps) scopes.pop_back();
    return scopes;
  }

  static void OpenScopeOf(const Item& event, std::vector<OpenScope>& scopes) {
    OpenScope scope{event.name(), event.end_ps(),
                    scopes.empty() ? nullptr : scopes.back().collective};
    if (event.name() == "record_param_comms" || absl::StartsWith(event.name(), "nccl:")) {
      Collective collective;
      AddCollectiveStats([&](absl::string_view key) { return event.FindStat(key); },
                         collective.numbers);
      if (!collective.numbers.empty() && collective.numbers[0].key == stat::kCollective) {
        collective.name = collective.numbers[0].value.ToString();
        collective.numbers.erase(collective.numbers.begin());
        scope.collective = std::make_shared<const Collective>(std::move(collective));
      }
    }
    scopes.push_back(std::move(scope));
  }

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

  void RememberLaunch(const Item& event, const std::vector<OpenScope>& scopes) {
    const std::optional<StatValue> id = event.FindStat(stat::kCorrelationId);
    if (!id) return;
    Launch launch;
    for (size_t i = 0; i < std::min(scopes.size(), kMaxLaunchLevels); ++i) {
      launch.levels.push_back(scopes[i].name);
    }
    if (!scopes.empty()) {
      launch.innermost = scopes.back().name;
      launch.collective = scopes.back().collective;
    }
    // The step is the process's: the backward pass launches from a thread of its own.
    if (event.start_ps < step_end_ps_) launch.step = step_;
    if (found_steps_) launch.step = found_steps_->open_number();
    launch.is_of_graph = absl::StrContains(event.name(), "GraphLaunch");
    launches_.Put(id->bits, std::move(launch));
  }

  absl::Status AddDeviceEvent(const Item& event) {
    if (event.placed->is_from_xla) return AddXlaEvent(event);
    const LineKind kind = DeviceLineKindOf(event);
    const std::optional<StatValue> id = event.FindStat(stat::kCorrelationId);
    const bool needs_launch = id && kind == LineKind::kStream;
    while (needs_launch && next_host_ != nullptr && launches_.Find(id->bits) == nullptr &&
           next_host_->start_ps <= event.start_ps + kMaxGpuLeadPs) {
      RETURN_IF_ERROR(AddNextHostEvent());
    }
    ReadStats(event);
    if (const Launch* launch = needs_launch ? launches_.Find(id->bits) : nullptr) {
      Annotate(event, *launch);
    } else if (needs_launch) {
      ++(*output_.process().mutable_counts())["device events with no known launch"];
    }
    return Write(TargetOf(event, kind), event, event.name());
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

  void Annotate(const Item& event, const Launch& launch) {
    const auto add_if_absent = [&](const NamedStat& stat) {
      if (!event.FindStat(stat.key)) stats_.push_back(stat);
    };
    if (launch.is_of_graph) add_if_absent({stat::kGraphId, StatValue::Int(kUnnamedGraphId)});
    // Kineto copies only some of a collective's arguments to its kernel, and before 2023 none.
    if (launch.collective != nullptr &&
        (event.FindStat(stat::kCollective) || absl::StrContains(event.name(), "ccl"))) {
      add_if_absent({stat::kCollective, StatValue::Text(launch.collective->name)});
      for (const NamedStat& stat : launch.collective->numbers) add_if_absent(stat);
    }
    // A trace that planetrace exported has the rest already.
    if (event.FindStat(level_keys_[0]) || event.FindStat(stat::kStepNumber)) return;
    for (size_t i = 0; i < launch.levels.size(); ++i) {
      stats_.push_back({level_keys_[i], StatValue::Text(launch.levels[i])});
    }
    if (!launch.innermost.empty()) {
      op_ = ParseOpName(launch.innermost).ForXProf();
      stats_.push_back({stat::kTfOp, StatValue::Text(op_)});
    }
    if (launch.step) stats_.push_back({stat::kStepNumber, StatValue::Int(*launch.step)});
  }

  void ReadStats(const Item& event) {
    stats_.clear();
    event.ForEachStat([&](const NamedStat& stat) { stats_.push_back(stat); });
    if (correlation_offset_ == 0) return;
    for (NamedStat& stat : stats_) {
      if (stat.key == stat::kCorrelationId) stat.value.bits += correlation_offset_;
    }
  }

  // `thread` tells apart threads that the trace gives one tid.
  const Target& TargetOf(const Item& event, LineKind kind, size_t thread = 0) {
    const auto [entry, is_new] = targets_.try_emplace({event.track, kind, thread});
    if (!is_new) return entry->second;
    const TracePid& pid = trace_.pids[event.group->pid];
    LineInfo line{event.track->line.id, kind, "", StagedStream::OriginNs(trace_) + trace_.base_ns};
    if (const auto named = pid.thread_names.find(line.id); named != pid.thread_names.end()) {
      line.name = named->second;
    }
    if (kind == LineKind::kCounters) {
      line.name = kCounterLine;
    } else if (event.placed->is_on_device) {
      if (kind != LineKind::kImported) {
        line.name = absl::StrCat(kind == LineKind::kStream ? "Stream #" : "On stream ", line.id);
      }
    } else if (event.group->pid != window_.main_pid || thread > 0) {
      // Its tid may be that of one of the process's own threads.
      if (line.name.empty())
        line.name = absl::StrCat(pid.name.empty() ? pid.text : pid.name, " ", line.id);
      const int64_t spare = kFirstSpareLine + kMaxTraceTableSize + std::ssize(spare_lines_);
      line.id = spare_lines_.try_emplace({event.group->pid, line.id, thread}, spare).first->second;
    }
    return entry->second = {&output_.PlaneOf(event.placed->plane_name, event.placed->plane_id),
                            line};
  }

  absl::Status Write(const Target& target, const Item& event, absl::string_view name) {
    return Write(target, event.start_ps, event.duration_ps, name, stats_);
  }

  absl::Status Write(const Target& target, int64_t start_ps, int64_t duration_ps,
                     absl::string_view name, const std::vector<NamedStat>& stats) {
    ChunkBuilder& plane = *target.plane;
    plane.Add(plane.RunOf(target.line), start_ps, duration_ps, name, stats);
    if (++written_ % kEventsPerAdvance == 0) advance_(kEventsPerAdvance);
    return output_.FlushIfFull(plane);
  }

  const TraceWindow& window_;
  const StagedTrace& trace_;
  const uint64_t correlation_offset_;
  absl::FunctionRef<void(uint64_t)> advance_;
  ImportedHost& output_;
  StagedStream host_;
  StagedStream devices_;
  const Item* next_host_ = nullptr;
  uint64_t written_ = 0;
  absl::flat_hash_map<std::tuple<const Track*, LineKind, size_t>, Target> targets_;
  std::map<std::tuple<int, int64_t, size_t>, int64_t> spare_lines_;
  absl::flat_hash_map<int64_t, std::vector<OpenScope>> scopes_;
  TorchFrames frames_;
  RecentMap<Launch> launches_{kRememberedLaunches};
  std::map<int64_t, int64_t> legacy_ends_ps_;  // By device.
  int64_t step_ = 0;
  int64_t step_end_ps_ = INT64_MIN;
  std::optional<HeldStep> held_step_;
  ProfilerStepContents step_contents_;
  std::optional<OptimizerSteps> found_steps_;  // Only if the window marks no steps.
  Target found_steps_target_;
  std::vector<std::string> level_keys_;
  std::vector<NamedStat> stats_;
  std::string op_;
};

}  // namespace

absl::Status JoinTorchEvents(const TraceWindow& window, uint64_t correlation_offset,
                             absl::FunctionRef<void(uint64_t)> advance, ImportedHost& output) {
  RETURN_IF_ERROR(TorchJoiner(window, correlation_offset, advance, output).Join());
  const auto& warnings = window.trace->events.manifest().warnings();
  return warnings.empty() ? absl::OkStatus() : absl::DataLossError(warnings[0]);
}

}  // namespace planetrace
