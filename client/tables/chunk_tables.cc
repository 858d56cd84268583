#include "client/tables/chunk_tables.h"

#include "proto/analysis/process_analysis.h"
#include "proto/xplane/sample_slices.h"

namespace planetrace::tables {
namespace {

using analysis::LineRole;

bool IsCounterLine(const LineInfo& line) {
  return line.kind == LineKind::kCounters ||
         (line.kind == LineKind::kImported && line.name == kCounterLine);
}

constexpr absl::string_view kCopyKind = "copy";

// The kinds of GPU work are those of the report's kernels view.
absl::string_view KindOfEvent(LineRole role, LineKind line, const std::string& name) {
  if (role == LineRole::kDevice) {
    const analysis::DeviceWorkKind kind = analysis::KindOfDeviceEvent(name);
    if (kind == analysis::DeviceWorkKind::kCopy) return kCopyKind;
    return kind == analysis::DeviceWorkKind::kCompute ? "compute" : "communication";
  }
  // TensorFlow and JAX write Python frames as "$file:line function".
  if (role == LineRole::kImportedHost) return name.starts_with('$') ? "python" : "scope";
  constexpr std::pair<LineKind, absl::string_view> kKinds[] = {
      {LineKind::kScopes, "scope"},      {LineKind::kNvtx, "nvtx"},
      {LineKind::kCudaApi, "cuda_api"},  {LineKind::kTorch, "op"},
      {LineKind::kPython, "python"},     {LineKind::kSteps, "step"},
      {LineKind::kRanges, "range"},      {LineKind::kNccl, "nccl"},
      {LineKind::kOverhead, "overhead"}, {LineKind::kWaits, "wait"},
      {LineKind::kMemory, "memory"},     {LineKind::kPhases, "phase"},
      {LineKind::kPauses, "pause"},      {LineKind::kCollectives, "collective"},
      {LineKind::kFaults, "fault"}};
  for (const auto& [kind, text] : kKinds) {
    if (kind == line) return text;
  }
  return "other";
}

StepIndex::Cursor StepsOfLine(const ProcessOutline& process, const Chunk& chunk,
                              const LineInfo& line) {
  if (analysis::IsDevicePlaneName(chunk.plane_name)) return process.device_steps().OfProcess();
  return process.host_steps().OfThread(analysis::ThreadKeyOf(chunk, line));
}

}  // namespace

void EventsTable::AddChunk(const Chunk& chunk) {
  types_.assign(chunk.types.size(), TypeCodes());
  stats_.BeginChunk(chunk);
  device_.Set(DeviceOf(chunk));
  for (const Run& run : chunk.runs) {
    if (run.line.kind != LineKind::kSamples && !IsCounterLine(run.line)) AddRun(chunk, run);
  }
}

void EventsTable::AddRun(const Chunk& chunk, const Run& run) {
  thread_id_.Set(run.line.id);
  thread_.Set(process().ThreadName(chunk, run.line));
  const bool is_on_device = analysis::IsDevicePlaneName(chunk.plane_name);
  const LineRole role = analysis::RoleOfLine(chunk.plane_name, run.line);
  StepIndex::Cursor steps = StepsOfLine(process(), chunk, run.line);
  const TimeBase::PlacedRun placed = host().Place(run);
  // Neighbours are mostly of one step, which is then looked up once.
  std::optional<int64_t> launch_number;
  std::optional<int64_t> launch_step;
  for (const Row& row : placed.rows) {
    TypeCodes& type = types_[row.type];
    if (type.run != &run) [[unlikely]] {
      const std::string& name = chunk.types[row.type].name;
      type = {name_.CodeOf(name), kind_.CodeOf(KindOfEvent(role, run.line.kind, name)), &run};
    }
    const StatsColumn::Found found = stats_.Find(row);
    const analysis::Interval time = host().TimeOf(placed, row);
    kind_.Add(found.is_copy && role == LineRole::kDevice ? kind_.CodeOf(kCopyKind) : type.kind);
    name_.Add(type.name);
    time_.Add(host(), time, found.is_aggregate ? Known::kDuration : Known::kBoth);
    std::optional<int64_t> step;
    if (is_on_device && found.step_number) {
      if (found.step_number != launch_number) {
        launch_number = found.step_number;
        launch_step = process().StepOfLaunch(*launch_number);
      }
      step = launch_step;
    } else if (!found.is_aggregate) {
      step = steps.At(time.start_ps);
    }
    step_.Set(step);
    stats_.Add(found, /*skips_step_number=*/step == found.step_number);
    correlation_id_.Add(found.apart ? std::optional(found.apart->AsInt()) : std::nullopt);
    EndRow();
  }
}

void SamplesTable::AddChunk(const Chunk& chunk) {
  frames_.assign(chunk.stacks.frames.size(), TextCode());
  for (const Run& run : chunk.runs) {
    if (run.line.kind != LineKind::kSamples) continue;
    thread_id_.Set(run.line.id);
    thread_.Set(process().ThreadName(chunk, run.line));
    StepIndex::Cursor steps = StepsOfLine(process(), chunk, run.line);
    const TimeBase::PlacedRun placed = host().Place(run);
    for (const Row& row : placed.rows) {
      const std::optional<Sample> sample = ReadSample(chunk, row);
      if (!sample) {
        host().Warn(host().record().name() +
                    " has samples that this planetrace cannot read: upgrade it");
        continue;
      }
      const analysis::Interval time = host().TimeOf(placed, row);
      time_.Add(host(), time);
      step_.Set(steps.At(time.start_ps));
      samples_.Add(static_cast<int64_t>(sample->count));
      state_.Add(NameOf(sample->activity));
      system_call_.Add(sample->system_call);
      gil_holder_.Add(sample->gil_holder == 0 ? std::nullopt
                                              : std::optional<int64_t>(sample->gil_holder));
      AddStack(chunk.stacks, sample->stack);
      EndRow();
    }
  }
}

void SamplesTable::AddStack(const StackTable& stacks, uint32_t stack) {
  // The innermost Python frame, or else the innermost of all.
  StackFrame place = stack == 0 ? StackFrame() : stacks.InnermostOf(stack);
  innermost_first_.clear();
  for (; stack != 0; stack = stacks.CallerOf(stack)) {
    const StackFrame frame = stacks.InnermostOf(stack);
    if (place.kind != FrameKind::kPython && frame.kind == FrameKind::kPython) place = frame;
    TextCode& code = frames_[stacks.nodes[stack - 1].frame];
    if (!code.is_known()) code = stack_.CodeOf(FrameText(frame));
    innermost_first_.push_back(code);
  }
  for (size_t i = innermost_first_.size(); i-- > 0;) stack_.AddItem(innermost_first_[i]);
  stack_.EndList();
  function_.Add(place.function);
  file_.Add(place.file);
  line_.Add(place.line > 0 ? std::optional(place.line) : std::nullopt);
}

void CountersTable::AddChunk(const Chunk& chunk) {
  stats_.BeginChunk(chunk);
  device_.Set(DeviceOf(chunk));
  for (const Run& run : chunk.runs) {
    if (!IsCounterLine(run.line)) continue;
    StepIndex::Cursor steps = StepsOfLine(process(), chunk, run.line);
    const TimeBase::PlacedRun placed = host().Place(run);
    for (const Row& row : placed.rows) {
      const int64_t time_ps = host().TimeOf(placed, row).start_ps;
      name_.Add(chunk.types[row.type].name);
      time_.Add(host().ToNs(time_ps));
      step_.Set(steps.At(time_ps));
      const StatsColumn::Found found = stats_.Find(row);
      value_.Add(found.apart ? std::optional(found.apart->AsDouble()) : std::nullopt);
      stats_.Add(found);
      EndRow();
    }
  }
}

}  // namespace planetrace::tables
