#include "tracer/stacks/sampler.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "tracer/abi/ticks.h"
#include "tracer/stacks/proc_file.h"

namespace planetrace::stacks {
namespace {

using abi::Activity;
using StateKind = ThreadState::Kind;

int64_t SteadyNs() { return abi::ReadClockNs(CLOCK_MONOTONIC); }
int64_t OwnCpuNs() { return abi::ReadClockNs(CLOCK_THREAD_CPUTIME_ID); }

}  // namespace

Sampler::Sampler(ProcessMemory memory, int proc_fd, int32_t pid, const SymbolSource& symbols,
                 RecordSink& sink)
    : pid_(pid),
      symbols_(symbols),
      writer_(sink),
      files_(proc_fd, pid),
      table_(files_),
      schedule_(SteadyNs()),
      python_(memory, writer_),
      native_(memory, proc_fd, sink),
      is_this_process_(memory.is_this_process()),
      now_ns_(SteadyNs()) {
  // Threads inherit their name, so in a program of that name it says nothing.
  char buffer[32];
  const std::string_view name = ReadProcFile(proc_fd, "comm", buffer);
  names_tell_agent_threads_ =
      name.size() != sizeof kAgentThreadName || !name.starts_with(kAgentThreadName);
}

void Sampler::SetRate(uint32_t hz) { schedule_.SetRate(hz, SteadyNs()); }

void Sampler::LimitDescriptors(uint32_t count) {
  const uint32_t for_perf = std::min(count / 4 + 1, NativeStacks::kMaxEvents);
  native_.LimitDescriptors(for_perf);
  files_.LimitDescriptors(count - std::min(count, for_perf));
}

int64_t Sampler::NsUntilTick() const { return schedule_.due_ns() - SteadyNs(); }

bool Sampler::Tick() {
  const int64_t now_ns = SteadyNs();
  if (!has_written_tick_ || now_ns < schedule_.due_ns()) return TickAtEdge();
  return Tick(schedule_.LastDueNs(now_ns));
}

bool Sampler::TickAtEdge() { return Tick(std::nullopt); }

bool Sampler::Tick(std::optional<int64_t> due_ns) {
  due_ns_ = due_ns;
  const int64_t now_ns = SteadyNs();
  span_ns_ = now_ns - std::exchange(now_ns_, now_ns);
  const int64_t own_cpu_ns = OwnCpuNs();
  own_advance_ns_ = std::max<int64_t>(0, own_cpu_ns - std::exchange(own_cpu_ns_, own_cpu_ns));

  const abi::SamplerStart start{};
  has_written_start_ =
      has_written_start_ || writer_.Write(abi::RecordType::kSamplerStart, {BytesOf(&start)});
  AttachToPython();
  if (has_written_start_) python_.BeginTick();
  native_.BeginTick();
  use_ = {.job_ns = table_.FindThoseThatRan(now_ns)};
  constexpr int64_t kActiveForNs = 1'000'000'000;
  if (use_.job_ns > 0) job_is_active_until_ns_ = now_ns + kActiveForNs;
  const bool has_sampled_all = has_written_start_ && SampleAllThreads();
  if (!has_sampled_all || !WriteTick()) ++missed_ticks_;

  use_.tick_ns = OwnCpuNs() - own_cpu_ns;
  schedule_.CountTick(SteadyNs(), use_);
  const auto is_sampled = [](const SampledThread& thread) { return !thread.is_left_out; };
  const bool has_ended = has_sampled_all && std::ranges::none_of(table_.threads(), is_sampled);
  if (!has_ended) MakeRemarks();
  return !has_ended;
}

// A program may load Python at any time.
void Sampler::AttachToPython() {
  constexpr int64_t kRetryNs = 250'000'000;
  if (python_support_ != PythonStacks::Support::kAbsent || now_ns_ < attach_due_ns_) return;
  attach_due_ns_ = now_ns_ + kRetryNs;
  python_support_ = python_.Attach(symbols_);
  if (python_support_ != PythonStacks::Support::kSupported) return;
  for (SampledThread& thread : table_.threads()) thread.may_have_changed = true;
}

bool Sampler::SampleAllThreads() {
  if (!files_.can_list()) {
    table_.Add(pid_, now_ns_);
    if (python_support_ == PythonStacks::Support::kSupported) {
      if (const uint32_t holder = python_.GilHolder(); holder != 0) table_.Add(holder, now_ns_);
    }
  }
  // A thread that is put off keeps its last sample, so the time goes to where it was before. That
  // is worth it only against a crowd, and never for the main thread, which may well drive the job
  // while it hardly runs.
  constexpr int kCrowdOfQuietThreads = 6;
  int due_and_quiet = 0;
  const bool is_crowd = std::ranges::any_of(table_.threads(), [&](const SampledThread& thread) {
    return MayNeedSample(thread) && IsQuiet(thread) && ++due_and_quiet == kCrowdOfQuietThreads;
  });
  for (SampledThread& thread : table_.threads()) {
    const bool takes_turns = is_crowd && IsQuiet(thread) && PerfIdOf(thread) != pid_;
    if (MayNeedSample(thread) && !takes_turns && !SampleIfChanged(thread)) return false;
  }
  if (!SampleQuietThreads()) return false;
  // Only now is it known which have gone, and so whether the count of threads hides new ones.
  if (!table_.Refresh(now_ns_)) return true;
  for (SampledThread& thread : table_.threads()) {
    if (thread.sampled_ns == 0 && !SampleThread(thread)) return false;
  }
  return true;
}

// They take turns while their allowance lasts, and the rest keep their last sample for now. A tick
// at the edge of a window is the last chance, so it takes them all.
bool Sampler::SampleQuietThreads() {
  const std::span<SampledThread> threads = table_.threads();
  std::optional<int64_t> began_ns;
  for (size_t turns = 0; turns < threads.size(); ++turns, ++next_quiet_) {
    if (next_quiet_ >= threads.size()) next_quiet_ = 0;
    SampledThread& thread = threads[next_quiet_];
    if (!MayNeedSample(thread)) continue;
    if (due_ns_ && use_.quiet_ns >= schedule_.quiet_allowance_ns()) {
      has_put_off_quiet_ = true;
      break;
    }
    if (!began_ns) began_ns = OwnCpuNs();
    if (!SampleIfChanged(thread)) return false;
    use_.quiet_ns = OwnCpuNs() - *began_ns;
  }
  return true;
}

// Whether it has hardly run since a sample that did not find it running.
bool Sampler::IsQuiet(const SampledThread& thread) const {
  constexpr int64_t kLeastBusyNs = 300'000;
  constexpr int64_t kLeastBusyFraction = 30;
  return thread.activity != Activity{} && thread.activity != Activity::kRunning &&
         thread.advance_ns < std::max(kLeastBusyNs, span_ns_ / kLeastBusyFraction);
}

bool Sampler::MayNeedSample(const SampledThread& thread) const {
  if (thread.is_gone || thread.sampled_ns == now_ns_) return false;
  if (thread.may_have_changed) return true;
  if (thread.is_left_out) return false;
  // Without running, a thread can still lose its core, or see the GIL pass to another.
  if (thread.activity != Activity::kBlocked) return true;
  // It can also have been woken, and be waiting for a core. That lasts only where cores are short.
  return now_ns_ < contended_until_ns_ && !thread.is_idle && thread.has_woken;
}

bool Sampler::SampleIfChanged(SampledThread& thread) {
  const bool is_still_blocked = !thread.may_have_changed && thread.activity == Activity::kBlocked &&
                                files_.State(thread.handle).kind != StateKind::kRunnable;
  return is_still_blocked || SampleThread(thread);
}

bool Sampler::SampleThread(SampledThread& thread) {
  thread.sampled_ns = now_ns_;
  thread.may_have_changed = true;  // Until all of it is written.
  if (!UpdateName(thread)) return false;
  Observation seen;
  if (thread.is_left_out) {
    seen.state = files_.State(thread.handle);
  } else {
    seen = Observe(thread);
    AddNativeStack(thread, seen);
  }
  if (thread.is_left_out || seen.activity == Activity::kEnded) {
    if (!writer_.WriteEnd(thread)) return false;
    native_.Forget(PerfIdOf(thread));
    thread.is_left_out = true;
    thread.is_gone = seen.state.kind == StateKind::kGone;
  } else if (!writer_.WriteSample(thread, seen)) {
    return false;
  }
  thread.may_have_changed = !seen.native.has_value();
  return true;
}

// Threads are named soon after they start, if at all. So a name is read less often as they age.
bool Sampler::UpdateName(SampledThread& thread) {
  constexpr int64_t kLongestNameAgeNs = 2'000'000'000;
  if (thread.is_left_out || now_ns_ < thread.name_due_ns) return true;
  char buffer[64];
  const std::string_view name = files_.Name(thread.handle.listed_id, buffer);
  if (name == kAgentThreadName && names_tell_agent_threads_) {
    thread.is_left_out = true;
  } else if (!writer_.WriteName(thread, name)) {
    return false;
  }
  thread.name_due_ns = now_ns_ + std::min(now_ns_ - thread.found_ns, kLongestNameAgeNs);
  return true;
}

// The state and the stacks are read one after another, and the thread is not stopped for it. They
// belong together if the thread has not run in between, or was runnable both before and after.
Observation Sampler::Observe(SampledThread& thread) {
  constexpr int kTries = 3;
  constexpr int64_t kContendedAfterWaitNs = 1'000'000;
  constexpr int64_t kContendedForNs = 1'000'000'000;
  if (const std::optional<SchedulerTotals> totals = files_.Totals(thread.handle);
      totals && thread.core_share.Update(*totals, own_advance_ns_) >= kContendedAfterWaitNs) {
    contended_until_ns_ = now_ns_ + kContendedForNs;
  }

  Observation seen;
  std::optional<int64_t> before;
  std::optional<int64_t> after;
  bool has_moved = true;
  for (int tries = 0; tries < kTries; ++tries) {
    before = files_.Progress(thread.handle);
    seen = {.state = files_.State(thread.handle)};
    if (seen.state.kind == StateKind::kGone || seen.state.kind == StateKind::kZombie) {
      seen.activity = Activity::kEnded;
      return seen;
    }
    ReadStacks(thread, seen);
    after = files_.Progress(thread.handle);
    has_moved = before != after;
    if (seen.state.kind == StateKind::kUnknown) break;
    const bool clock_decides = files_.has_exact_clocks() && !has_moved;
    const bool belong_together =
        seen.state.kind == StateKind::kBlocked && before
            ? !has_moved
            : clock_decides || files_.State(thread.handle).kind == seen.state.kind;
    if (belong_together && seen.failure != PythonStacks::Failure::kTorn) break;
  }

  if (seen.state.kind == StateKind::kUnknown) {
    // All there is to go by is whether it ran for most of the time since its last sample.
    const bool is_busy =
        before && thread.sampled_progress >= 0 && *before - thread.sampled_progress > span_ns_ / 2;
    seen.activity = has_moved || is_busy ? Activity::kRunning : Activity::kBlocked;
  } else if (seen.state.kind == StateKind::kRunnable || has_moved) {
    // That includes one that blocks and wakes too quickly for any try to find it still.
    seen.activity = RunningOrWaiting(thread, before, after);
  } else if (python_support_ == PythonStacks::Support::kSupported &&
             seen.state.system_call == SYS_futex && python_.IsGilFutex(seen.state.first_argument)) {
    const uint32_t holder = python_.GilHolder(seen.state.first_argument);
    seen.activity = Activity::kWaitingForGil;
    seen.gil_holder = holder == thread.handle.id ? 0 : holder;
  } else {
    seen.activity = Activity::kBlocked;
  }
  thread.has_woken |= thread.sampled_progress >= 0;
  thread.sampled_progress = after.value_or(-1);
  return seen;
}

// It comes right after `seen.state`. It may be called again for the same sample, and the last call
// counts.
void Sampler::ReadStacks(const SampledThread& thread, Observation& seen) {
  if (python_support_ != PythonStacks::Support::kSupported) return;
  seen.failure = python_.Read(thread.handle.id, seen.python);
}

int32_t Sampler::PerfIdOf(const SampledThread& thread) const {
  return static_cast<int32_t>(is_this_process_ ? thread.handle.id : thread.handle.listed_id);
}

void Sampler::AddNativeStack(SampledThread& thread, Observation& seen) {
  std::span<const abi::PythonFrame>& frames = seen.python.frames;
  // Where Python waits for the GIL, its line says all that there is to say.
  if (seen.activity == Activity::kEnded || seen.failure != PythonStacks::Failure::kNone ||
      (seen.activity == Activity::kWaitingForGil && !frames.empty())) {
    return;
  }
  NativeStacks::PythonPosition position(python_, thread.handle.id, frames);
  if (seen.activity == Activity::kRunning || seen.activity == Activity::kWaitingForCore) {
    frames = {kept_frames_, std::ranges::copy(frames, kept_frames_).out};
    seen.native = native_.OfRunnable(PerfIdOf(thread), position);
    return;
  }
  seen.native = native_.OfBlocked(seen.state.stack_pointer, seen.state.program_counter, position);
  if (files_.Progress(thread.handle).value_or(-1) != thread.sampled_progress) seen.native.reset();
}

Activity Sampler::RunningOrWaiting(SampledThread& thread, std::optional<int64_t> progress_before,
                                   std::optional<int64_t> progress_after) {
  std::optional<Activity> certain;
  if (progress_before != progress_after) {
    certain = Activity::kRunning;
  } else if (files_.has_exact_clocks() && progress_after == thread.sampled_progress) {
    certain = Activity::kWaitingForCore;  // It has had no core since its last sample.
  }
  return thread.core_share.Choose(certain, span_ns_);
}

bool Sampler::WriteTick() {
  // The first tick stands for one period, which must not reach back to before the process began.
  const int64_t period_ns = has_written_tick_ ? schedule_.mean_interval_ns()
                                              : std::min(schedule_.mean_interval_ns(), span_ns_);
  const int64_t late_ns = due_ns_ ? SteadyNs() - *due_ns_ : 0;
  const abi::SampleTick tick{.period_us = static_cast<uint32_t>(period_ns / 1000 + 1),
                             .missed = missed_ticks_,
                             .late_us = static_cast<uint32_t>(late_ns / 1000)};
  if (!writer_.Write(abi::RecordType::kSampleTick, {BytesOf(&tick)})) return false;
  has_written_tick_ = true;
  missed_ticks_ = 0;
  return true;
}

void Sampler::MakeRemarks() {
  while (const char* lack = files_.TakeLack()) writer_.Remark(lack);
  if (table_.has_overflowed() && !std::exchange(has_remarked_overflow_, true)) {
    writer_.Remark(
        "stack samples leave out some threads, since there are too many to keep track of");
  }
  // These two are said again for as long as they are so, and each capture keeps a note only once.
  if (schedule_.is_slowed()) {
    writer_.RemarkOnNow(
        "stack samples were at times taken less often than asked, to keep their cost low with so "
        "many threads or such deep stacks: capture for longer to make up for it");
  }
  if (std::exchange(has_put_off_quiet_, false)) {
    writer_.RemarkOnNow(
        "threads that wake only for moments were at times sampled less often than the others, to "
        "keep the cost low");
  }
}

}  // namespace planetrace::stacks
