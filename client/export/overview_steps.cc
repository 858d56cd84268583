#include "client/export/overview_steps.h"

#include <algorithm>
#include <span>

#include "client/export/xevent_encoder.h"
#include "proto/xplane/folding.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

// XProf takes these for input, by how their names start.
constexpr absl::string_view kWaitOnHost = "IteratorGetNext (waiting for the loader)";
constexpr absl::string_view kWaitOnGpu = "MemcpyHToD (waiting for the loader)";
// It counts a device event only if that has a correlation id. No launch has this one.
constexpr int64_t kNoLaunch = INT64_MAX;
// It takes a host event that has this stat for its step's bounds.
constexpr absl::string_view kStepNameStat = "step_name";

// The first of them that ends after `time_ps`, and those after it. They must not overlap.
template <typename Item>
std::span<const Item> From(const std::vector<Item>& items, int64_t time_ps) {
  return {std::partition_point(items.begin(), items.end(),
                               [&](const Item& item) { return item.end_ps <= time_ps; }),
          items.end()};
}

analysis::Interval Clip(const analysis::Interval& time, const analysis::Interval& bounds) {
  return {std::max(time.start_ps, bounds.start_ps), std::min(time.end_ps, bounds.end_ps)};
}

}  // namespace

class OverviewSteps::LineWriter {
 public:
  LineWriter(XSpaceWriter& writer, XSpaceWriter::Plane& plane, XSpaceWriter::Line& line)
      : writer_(writer), plane_(plane), line_(line) {}

  void Add(absl::string_view name, const Interval& time, const std::vector<NamedStat>& stats = {}) {
    const size_t room = XEventEncoder::kEventBytes + stats.size() * XEventEncoder::kStatBytes;
    XEventEncoder encoder(Spill::Reserve(*line_.events, room), plane_.TypeId(name), time.ps());
    encoder.SetOffset(time.start_ps);
    for (const auto& [key, value] : stats) {
      encoder.AddNumber(plane_.StatId(key), value.kind,
                        value.is_text() ? plane_.StatId(value.text) : value.bits);
    }
    writer_.CommitEvent(line_, encoder.Finish());
  }

  static std::vector<NamedStat> ConsumerOf(const Flow& flow) {
    return {{stat::kConsumerType, StatValue::Int(flow.type)},
            {stat::kConsumerId, StatValue::Uint(flow.id)}};
  }

 private:
  XSpaceWriter& writer_;
  XSpaceWriter::Plane& plane_;
  XSpaceWriter::Line& line_;
};

OverviewSteps::Flow OverviewSteps::NewFlow() {
  constexpr uint64_t kFirstId = 0x5bd1e995'00000000;  // Far from any that a tracer counts up to.
  return {.id = FoldFlowId(kFirstId + ++flow_count_, ordinal_)};
}

bool OverviewSteps::HasRoom(size_t count, int64_t now_ps) {
  if (count >= kMaxKept) full_from_ps_ = std::min(full_from_ps_, now_ps);
  return now_ps < full_from_ps_;
}

void OverviewSteps::AddMarker(const Marker& marker, int64_t thread) {
  NoteStart(marker.start_ps);
  step_thread_ = thread;
  if (!HasRoom(markers_.size(), marker.start_ps)) return;
  latest_marker_[marker.number] = markers_.size();
  markers_.push_back({marker});
}

void OverviewSteps::AddEvent(const Event& event, XSpaceWriter::Plane& plane,
                             std::optional<int64_t> step_number) {
  NoteStart(event.start_ps);
  const Interval time{event.start_ps, event.end_ps()};
  const LineKind kind = event.track->line.kind;
  if (kind == LineKind::kStream) {
    AddWork(&plane, time, step_number);
  } else if (kind == LineKind::kPhases) {
    if (event.name() == kLoadingPhase) AddWait(time, *event.track);
    for (const absl::string_view name : {kForwardPhase, kBackwardPhase, kOptimizerPhase}) {
      if (event.name() == name) AddPhase(time, name);
    }
  } else if (SharesThreadLine(kind) && event.name().starts_with("enumerate(DataLoader)")) {
    AddWait(time, *event.track);
  }
}

void OverviewSteps::AddWait(const Interval& wait, const Track& track) {
  // A thread that prefetches keeps nobody waiting.
  const bool drives_job =
      track.line.id == track.plane->process->pid() || track.line.id == step_thread_;
  if (!drives_job || !HasRoom(waits_.size(), wait.start_ps)) return;
  // With --torch, each wait comes both as a phase and as PyTorch's own range.
  if (!waits_.empty() && wait.start_ps < waits_.back().end_ps) {
    waits_.back().end_ps = std::max(waits_.back().end_ps, wait.end_ps);
  } else if (wait.ps() > 0) {
    waits_.push_back(wait);
  }
}

void OverviewSteps::AddPhase(const Interval& phase, absl::string_view name) {
  const bool is_nested = !phases_.empty() && phase.start_ps < phases_.back().end_ps;
  if (!is_nested && gpus_.empty() && phases_.size() < 4 * kMaxKept)
    phases_.push_back({phase, name});
}

void OverviewSteps::AddWork(XSpaceWriter::Plane* gpu, const Interval& work,
                            std::optional<int64_t> step_number) {
  if (std::find(gpus_.begin(), gpus_.end(), gpu) == gpus_.end()) gpus_.push_back(gpu);
  const auto found = step_number ? latest_marker_.find(*step_number) : latest_marker_.end();
  if (found == latest_marker_.end() || work.start_ps >= full_from_ps_) return;
  auto& all = markers_[found->second].work;
  const auto own =
      std::find_if(all.begin(), all.end(), [&](const GpuWork& one) { return one.gpu == gpu; });
  if (own == all.end()) {
    all.push_back({gpu, work});
  } else {
    own->time.end_ps = std::max(own->time.end_ps, work.end_ps);
  }
}

// A step starts with its marker, unless it was timed by its GPU work, which comes later.
OverviewSteps::KeptMarker* OverviewSteps::FindMarker(const analysis::Step& step, bool is_retimed) {
  constexpr int kMaxStepsAhead = 256;
  auto marker = std::partition_point(markers_.begin(), markers_.end(), [&](const Marker& one) {
    return one.start_ps <= step.start_ps;
  });
  KeptMarker* found = nullptr;
  for (int looked = 0; marker != markers_.begin() && looked < kMaxStepsAhead; ++looked) {
    --marker;
    if (marker->is_step) break;
    if (is_retimed && marker->number == step.number) return &*marker;
    // Of several that start together, the outermost that fits comes last here.
    if (marker->start_ps == step.start_ps && marker->end_ps <= step.end_ps) found = &*marker;
  }
  return found;
}

// XProf has no time between steps, so the batches that are loaded just before a step go with it.
// Earlier waits in the gap, as of an evaluation, are more than a step's other time away.
int64_t OverviewSteps::StartWithLoading(const Interval& gap, int64_t step_ps) const {
  auto wait = std::partition_point(waits_.begin(), waits_.end(),
                                   [&](const Interval& one) { return one.start_ps < gap.end_ps; });
  int64_t start_ps = gap.end_ps;
  for (int64_t other_ps = 0; wait != waits_.begin() && start_ps > gap.start_ps;) {
    --wait;
    other_ps += std::max<int64_t>(start_ps - wait->end_ps, 0);
    if (wait->end_ps <= gap.start_ps || other_ps > step_ps) break;
    start_ps = std::max(wait->start_ps, gap.start_ps);
  }
  return start_ps;
}

std::vector<OverviewSteps::DrawnStep> OverviewSteps::ChooseSteps(
    const analysis::StepSummary& summary) {
  std::vector<DrawnStep> steps;
  int64_t previous_end_ps = INT64_MIN;
  for (const analysis::Step& step : summary.steps) {
    KeptMarker* marker = FindMarker(step, summary.runs_ahead_of_gpu);
    const int64_t start_ps = marker != nullptr ? marker->start_ps : step.start_ps;
    const int64_t gap_start_ps = std::exchange(previous_end_ps, step.end_ps);
    if (start_ps < starts_.start_ps || start_ps > starts_.end_ps || start_ps >= full_from_ps_)
      continue;
    if (marker != nullptr) marker->is_step = true;
    // Before the first step there may have been a whole start-up, so its gap is not looked at.
    const Interval gap{gap_start_ps == INT64_MIN ? step.start_ps : gap_start_ps, step.start_ps};
    steps.push_back({{StartWithLoading(gap, step.ps()), step.end_ps},
                     step.number,
                     marker,
                     marker != nullptr ? marker->flow : NewFlow()});
  }
  return steps;
}

// Whether XProf would be right without help: the GPU's work fills the steps, to within 1%.
bool OverviewSteps::GpuAloneShows(const std::vector<DrawnStep>& steps) const {
  if (gpus_.size() != 1 || !waits_.empty() || steps.size() != markers_.size()) return false;
  int64_t gaps_ps = 0;
  int64_t steps_ps = 0;
  const GpuWork* previous = nullptr;
  for (const DrawnStep& step : steps) {
    if (step.marker == nullptr) return false;
    if (step.marker->work.empty()) continue;  // XProf leaves it out either way.
    const GpuWork& work = step.marker->work[0];
    if (previous != nullptr) {
      gaps_ps += std::abs(work.time.start_ps - previous->time.end_ps);
      steps_ps += step.ps();
    }
    previous = &work;
  }
  return gaps_ps < steps_ps / 100;
}

void OverviewSteps::WriteOnHost(const std::vector<DrawnStep>& steps, LineWriter& line) const {
  for (const DrawnStep& step : steps) {
    const std::string name = absl::StrCat("step ", step.number);
    if (step.marker == nullptr) {
      line.Add("step", step,
               {{stat::kIsRoot, StatValue::Int(1)},
                {stat::kStepNumber, StatValue::Int(step.number)},
                {stat::kProducerType, StatValue::Int(step.flow.type)},
                {stat::kProducerId, StatValue::Uint(step.flow.id)}});
    } else if (gpus_.empty()) {
      std::vector<NamedStat> stats = LineWriter::ConsumerOf(step.flow);
      stats.push_back({kStepNameStat, StatValue::Text(name)});
      line.Add("whole step", step, stats);
    }
    if (!gpus_.empty()) continue;

    std::vector<Phase> parts;
    for (const Interval& wait : From(waits_, step.start_ps)) {
      if (wait.start_ps >= step.end_ps) break;
      parts.push_back({Clip(wait, step), kWaitOnHost});
    }
    for (const Phase& phase : From(phases_, step.start_ps)) {
      if (phase.start_ps >= step.end_ps) break;
      parts.push_back({Clip(phase, step), phase.name});
    }
    // XProf drops a step in which the host computes nothing. A nanosecond is enough.
    parts.push_back({Clip({step.end_ps - 1000, step.end_ps}, step), "end of the step"});
    std::sort(parts.begin(), parts.end(), [](const Phase& a, const Phase& b) {
      return std::pair(a.start_ps, b.end_ps) < std::pair(b.start_ps, a.end_ps);
    });
    for (const Phase& part : parts) line.Add(part.name, part);
  }
}

void OverviewSteps::WriteOnGpu(const std::vector<DrawnStep>& steps, const XSpaceWriter::Plane* gpu,
                               LineWriter& line) const {
  Interval time{0, INT64_MIN};
  for (size_t i = 0; i < steps.size(); ++i) {
    const DrawnStep& step = steps[i];
    // A GPU lags behind its host, and XProf leaves out a step's work that is outside of its time.
    time = {std::max(step.start_ps, time.end_ps), std::max(step.end_ps, time.end_ps)};
    if (step.marker != nullptr) {
      for (const GpuWork& work : step.marker->work) {
        if (work.gpu == gpu) time.end_ps = std::max(time.end_ps, work.time.end_ps);
      }
    }
    line.Add("whole step", time, LineWriter::ConsumerOf(step.flow));
    for (const Interval& wait : From(waits_, time.start_ps)) {
      if (wait.start_ps >= time.end_ps) break;
      line.Add(kWaitOnGpu, Clip(wait, time), {{stat::kCorrelationId, StatValue::Int(kNoLaunch)}});
    }
    // XProf adds to a step whatever follows it on the GPU, counters too, until another root comes.
    if (i + 1 == steps.size() || steps[i + 1].start_ps - time.end_ps > time.ps()) {
      line.Add("outside of steps", {time.end_ps, time.end_ps + 1},
               {{stat::kIsRoot, StatValue::Int(1)}});
    }
  }
}

void OverviewSteps::Write(const analysis::StepSummary& summary, XSpaceWriter& writer,
                          XSpaceWriter::Plane& host, NewLine new_line) {
  if (summary.has_more_steps && !summary.steps.empty()) {
    full_from_ps_ = std::min(full_from_ps_, summary.steps.back().end_ps);
  }
  const std::vector<DrawnStep> steps = ChooseSteps(summary);
  if (steps.empty() || GpuAloneShows(steps)) return;
  for (const KeptMarker& marker : markers_) {
    if (!marker.is_step && marker.start_ps < full_from_ps_) {
      writer.Overwrite(*marker.line, marker.root_offset, {"\0", 1});
    }
  }
  const auto has_no_marker = [](const DrawnStep& step) { return step.marker == nullptr; };
  if (gpus_.empty() || std::any_of(steps.begin(), steps.end(), has_no_marker)) {
    LineWriter line(writer, host, new_line(host));
    WriteOnHost(steps, line);
  }
  for (XSpaceWriter::Plane* gpu : gpus_) {
    LineWriter line(writer, *gpu, new_line(*gpu));
    WriteOnGpu(steps, gpu, line);
  }
}

}  // namespace planetrace
