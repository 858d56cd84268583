#include "server/history/progress_tracker.h"

#include <algorithm>
#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "proto/xplane/sample.h"
#include "proto/xplane/vocabulary.h"
#include "server/convert/slice.h"

namespace planetrace {
namespace {

constexpr size_t kStepsForUsual = 64;
constexpr size_t kFewestStepsForUsual = 5;
constexpr int kMaxSlowSteps = 16;
constexpr int64_t kLeastSlowStepNs = 1000 * kNsPerMs;
constexpr size_t kMaxOuterPhases = 64;
constexpr int64_t kHourNs = 3'600'000 * kNsPerMs;
constexpr size_t kHoursOfLongestSteps = 24;
// A step that was longer than this only once was a hang that ended, and is not to be expected
// again.
constexpr int64_t kLongestOnceNs = 300'000 * kNsPerMs;
constexpr int64_t kSamplesLastNs = 15'000 * kNsPerMs;
constexpr double kPhaseMemoryNs = 60e9;
constexpr absl::string_view kKnownPhases[] = {kLoadingPhase, kForwardPhase, kBackwardPhase,
                                              kOptimizerPhase};
// A thread that is blocked in one of these waits for a disk, and so is at work.
constexpr absl::string_view kStorageCalls[] = {
    "write",     "writev", "pwrite64", "pwritev", "pread64", "fsync",
    "fdatasync", "msync",  "sendfile", "close",   "rename",  "copy_file_range"};
constexpr absl::string_view kLibrariesThatSpin[] = {
    "cuda", "nccl", "rccl", "hip", "hsa", "mpi", "ucx", "libuc", "libtorch", "jax", "xla", "omp"};

bool IsCollectiveLine(const LineInfo& line) {
  return line.kind == LineKind::kCollectives || line.kind == LineKind::kNccl;
}

// The stack without the native frames at its end, which a thread that spins changes all the time.
uint32_t PythonPartOf(const StackTable& stacks, uint32_t stack) {
  uint32_t python = stack;
  while (python != 0 && stacks.InnermostOf(python).kind != FrameKind::kPython) {
    python = stacks.CallerOf(python);
  }
  return python;
}

// It waits for a disk, or computes in a library that is not known to spin while it waits.
bool IsAtNativeWork(const StackTable& stacks, const Sample& sample) {
  if (sample.activity == ThreadActivity::kBlocked) {
    return absl::c_linear_search(kStorageCalls, sample.system_call);
  }
  const uint32_t python = PythonPartOf(stacks, sample.stack);
  if (sample.activity == ThreadActivity::kWaitingForGil || python == 0) return false;
  bool has_native_frames = false;
  for (uint32_t stack = sample.stack; stack != python; stack = stacks.CallerOf(stack)) {
    const StackFrame frame = stacks.InnermostOf(stack);
    const auto is_it = [&](absl::string_view part) { return absl::StrContains(frame.file, part); };
    if (frame.kind != FrameKind::kNative) continue;
    if (absl::c_any_of(kLibrariesThatSpin, is_it)) return false;
    has_native_frames = true;
  }
  return has_native_frames;
}

}  // namespace

void ProgressTracker::Add(const Chunk& chunk) {
  if (HoldsSamples(chunk)) return AddSamples(chunk);
  // In the order of their ends, so that a step comes after its phases, and a phase after those in
  // it.
  std::vector<std::tuple<int64_t, int64_t, const LineInfo*, const Row*>> events;
  for (const Run& run : chunk.runs) {
    for (const Row& row : run.rows) {
      events.emplace_back(SpanOfRow(run.line, row).end_ns, row.duration_ps, &run.line, &row);
    }
  }
  absl::c_sort(events);
  for (const auto& [end_ns, duration_ps, line, row] : events) AddEvent(chunk, *line, *row);
}

void ProgressTracker::AddEvent(const Chunk& chunk, const LineInfo& line, const Row& row) {
  if (chunk.FindStat(row, stat::kCut)) return;
  const Span span = SpanOfRow(line, row);
  const std::string& name = chunk.types[row.type].name;
  if (const std::optional<StatValue> number = chunk.FindStat(row, stat::kStepNumber)) {
    AddStep(line, number->AsInt(), span);
  } else if (line.kind == LineKind::kPhases) {
    AddPhase(line.id, name, span);
  } else if (line.kind == LineKind::kPauses && name == kCompilation) {
    last_compilation_ns_ = span.end_ns;
  } else if (!IsCollectiveLine(line) || !chunk.FindStat(row, stat::kCollective)) {
    return;
  }
  // Another thread may go on with a heartbeat of its own while the steps stand still.
  if (step_thread_ != 0 && line.id != step_thread_) return;
  progress_.set_progress_ns(std::max(progress_.progress_ns(), span.end_ns));
}

void ProgressTracker::AddPhase(int64_t thread, const std::string& name, Span span) {
  if (thread != step_thread_ || !absl::c_linear_search(kKnownPhases, name)) return;
  int64_t own_ns = span.end_ns - span.start_ns;
  for (; !outer_phases_.empty() && outer_phases_.back().start_ns >= span.start_ns;
       outer_phases_.pop_back()) {
    own_ns -= outer_phases_.back().end_ns - outer_phases_.back().start_ns;
  }
  if (outer_phases_.size() == kMaxOuterPhases) outer_phases_.pop_front();
  outer_phases_.push_back(span);
  unfinished_phase_ns_[name] += static_cast<double>(std::max<int64_t>(own_ns, 0));
}

int64_t ProgressTracker::UsualStepNs() const {
  if (step_times_ns_.size() < kFewestStepsForUsual) return 0;
  std::vector<int64_t> times(step_times_ns_.begin(), step_times_ns_.end());
  const auto middle = times.begin() + static_cast<ptrdiff_t>(times.size() / 2);
  absl::c_nth_element(times, middle);
  return *middle;
}

void ProgressTracker::AddStep(const LineInfo& line, int64_t number, Span span) {
  const bool is_marked = line.kind != LineKind::kSteps;
  if (job_marks_steps_ && !is_marked) return;
  // A step around the last one, such as an epoch, is no step of the same kind.
  if (is_marked == job_marks_steps_ && span.start_ns < progress_.last_step().start_ns()) return;
  job_marks_steps_ = is_marked;
  const bool has_phases = std::exchange(step_thread_, line.id) == line.id;

  v1::Progress::Step& step = *progress_.mutable_last_step();
  // What a job does between two of its marks, such as a checkpoint, counts for the later step.
  if (progress_.steps() != 0 && number > step.number() && number - 1 == step.number()) {
    span.start_ns = std::min(span.start_ns, step.start_ns() + step.duration_ns());
  }
  const int64_t ns = span.end_ns - span.start_ns;
  step.set_number(number);
  step.set_start_ns(span.start_ns);
  step.set_duration_ns(ns);
  step.set_has_compilation(last_compilation_ns_ >= span.start_ns);
  step.set_usual_ns(ns < kLeastSlowStepNs ? 0 : UsualStepNs());
  if (step.usual_ns() != 0 && ns >= 2 * step.usual_ns()) {
    auto& slow = *progress_.mutable_slow_steps();
    if (slow.size() == kMaxSlowSteps) slow.erase(slow.begin());
    *slow.Add() = step;
  }
  if (step_times_ns_.size() == kStepsForUsual) step_times_ns_.pop_front();
  step_times_ns_.push_back(ns);
  progress_.set_steps(progress_.steps() + 1);

  // Start-up and compilations say nothing of how long the job may usually stand still.
  if (progress_.steps() > 1 && !step.has_compilation()) {
    longest_step_ns_[span.end_ns / kHourNs].Add(ns);
    if (longest_step_ns_.size() > kHoursOfLongestSteps) {
      longest_step_ns_.erase(longest_step_ns_.begin());
    }
  }

  if (!has_phases) return;
  const double kept = std::exp(-static_cast<double>(ns) / kPhaseMemoryNs);
  recent_step_ns_ = recent_step_ns_ * kept + static_cast<double>(ns);
  for (auto& [name, phase_ns] : unfinished_phase_ns_) {
    double& recent_ns = recent_phase_ns_[name];
    recent_ns = recent_ns * kept + std::exchange(phase_ns, 0);
  }
}

// A hung thread stays at one line of Python, whether it sleeps or spins. One that writes a
// checkpoint or evaluates a model moves on, computes, or waits for a disk.
void ProgressTracker::AddSamples(const Chunk& chunk) {
  const int64_t thread = step_thread_ != 0 ? step_thread_ : main_thread_;
  const auto run =
      absl::c_find_if(chunk.runs, [&](const Run& one) { return one.line.id == thread; });
  if (run == chunk.runs.end()) return;
  absl::flat_hash_map<uint32_t, int64_t> still_ns_of_stack;
  int64_t total_ns = 0;
  int64_t most_still_ns = 0;
  for (const Row& row : run->rows) {
    const Span span = SpanOfRow(run->line, row);
    sampled_until_ns_ = span.end_ns;
    const int64_t ns = span.end_ns - std::max(span.start_ns, progress_.progress_ns());
    const std::optional<Sample> sample = ReadSample(chunk, row);
    if (ns <= 0 || !sample) continue;
    total_ns += ns;
    if (IsAtNativeWork(chunk.stacks, *sample)) continue;
    most_still_ns =
        std::max(most_still_ns, still_ns_of_stack[PythonPartOf(chunk.stacks, sample->stack)] += ns);
  }
  progress_.set_busy_share(
      total_ns == 0 ? 0 : 1 - static_cast<double>(most_still_ns) / static_cast<double>(total_ns));
}

void ProgressTracker::SetOpenEvents(const Chunk& open) {
  progress_.set_is_compiling(false);
  progress_.set_is_in_collective(false);
  for (const Run& run : open.runs) {
    for (const Row& row : run.rows) {
      if (IsCollectiveLine(run.line)) progress_.set_is_in_collective(true);
      if (run.line.kind == LineKind::kPauses && open.types[row.type].name == kCompilation) {
        progress_.set_is_compiling(true);
      }
    }
  }
}

v1::Progress ProgressTracker::Describe(int64_t now_ns) const {
  v1::Progress progress = progress_;
  progress.set_usual_step_ns(UsualStepNs());
  TwoLongest of_day;
  for (const auto& [hour, of_hour] : longest_step_ns_) {
    of_day.Add(of_hour.first_ns);
    of_day.Add(of_hour.second_ns);
  }
  progress.set_longest_step_ns(
      std::max(std::min(of_day.first_ns, kLongestOnceNs), of_day.second_ns));
  // A process that is stopped gives no more samples.
  if (now_ns - sampled_until_ns_ > kSamplesLastNs) progress.clear_busy_share();
  for (const auto& [name, ns] : recent_phase_ns_) {
    (*progress.mutable_phase_shares())[name] = std::min(1.0, ns / std::max(recent_step_ns_, 1.0));
  }
  return progress;
}

}  // namespace planetrace
