#include "tracer/training/loop.h"

#include <cstdlib>
#include <new>
#include <utility>

#include "tracer/agent/system.h"
#include "tracer/training/runs.h"
#include "tracer/training/step_gate.h"

namespace planetrace::agent {
namespace {

constexpr size_t kPhaseCount = 3;
constexpr const char* kPhaseNames[kPhaseCount] = {"loading", "backward", "optimizer"};
// A jitted function of any name is the loop's once it has set the pace this often in a row.
constexpr int64_t kJitCallsForSteps = 4;
// A job may mark only a few steps, as for a profiler. After this many unmarked ones it has stopped.
constexpr uint32_t kMostUnmarkedSteps = 16;

// What only the loop's own thread reads.
struct LoopProgress {
  StepSource source = StepSource::kNone;
  uint32_t unmarked_steps = 0;
  // From the last step's end, since the time between two marked steps counts for the later one.
  uint32_t stall_mark = 0;
  Pacer optimizers;
  Pacer any_jits;
  Pacer training_jits;
  int64_t phases_begun[kPhaseCount] = {};

  // When a phase last began or ended, or a marked step began. A forward pass begins there.
  bool has_edge = false;
  uint32_t edge_run = 0;  // The ticks are known only if this is the present run.
  uint64_t edge_ticks = 0;
  bool is_main_thread = false;
};

// They are never freed, so the tracer's thread can go through their list at any time.
struct LoopThread {
  std::atomic<uint32_t> thread_id = 0;  // 0 while no thread has it.
  LoopThread* next = nullptr;
  LoopEvent step;
  LoopEvent phases[kPhaseCount];
  LoopEvent compilation;
  LoopProgress progress;
};

std::atomic<LoopThread*> loop_threads;
__thread LoopThread* own_loop __attribute__((tls_model("initial-exec")));
pthread_once_t loop_exit_key_once = PTHREAD_ONCE_INIT;
pthread_key_t loop_exit_key;
bool has_loop_exit_key;
std::atomic<bool> counts_from_capture;
std::atomic<bool> shows_training;

void OnLoopThreadExit(void* value) {
  if (value != own_loop) return;  // It is the parent's, from before a fork.
  const planetrace_arg cut = TextArg("cut", "exit");
  own_loop->compilation.Close(Track::kPauses, {&cut, 1});
  for (LoopEvent& phase : own_loop->phases) phase.Close(Track::kPhases, {&cut, 1});
  own_loop->step.Close(Track::kSteps, {&cut, 1});
  own_loop->thread_id = 0;
  own_loop = nullptr;
}

LoopThread* ClaimLoopThread(uint32_t thread_id) {
  for (LoopThread* loop = loop_threads; loop != nullptr; loop = loop->next) {
    if (uint32_t none = 0; loop->thread_id.compare_exchange_strong(none, thread_id)) return loop;
  }
  void* memory = malloc(sizeof(LoopThread));
  if (memory == nullptr) return nullptr;
  auto* loop = new (memory) LoopThread{.thread_id = thread_id, .next = loop_threads};
  while (!loop_threads.compare_exchange_weak(loop->next, loop)) {
  }
  return loop;
}

// Null if there is no memory.
LoopThread* OwnLoop() {
  if (own_loop != nullptr) return own_loop;
  const KeepErrno keep_errno;
  pthread_once(&loop_exit_key_once, [] {
    has_loop_exit_key = pthread_key_create(&loop_exit_key, OnLoopThreadExit) == 0;
  });
  if (!has_loop_exit_key) return nullptr;
  const uint32_t thread_id = ThreadId();
  own_loop = ClaimLoopThread(thread_id);
  if (own_loop == nullptr) return nullptr;
  own_loop->progress = {.is_main_thread = thread_id == static_cast<uint32_t>(getpid())};
  pthread_setspecific(loop_exit_key, own_loop);
  return own_loop;
}

// Null also while the thread compiles. A compiler runs the job's code only to trace it.
LoopThread* OwnLoopUnlessCompiling() {
  LoopThread* loop = OwnLoop();
  return loop == nullptr || loop->compilation.is_open() ? nullptr : loop;
}

void NoteEdge(LoopProgress& progress) {
  progress.has_edge = true;
  progress.edge_run = TrainingRun();
  if (progress.edge_run != 0) progress.edge_ticks = Ticks();
}

void WriteForwardPhase(const LoopProgress& progress) {
  // With activation checkpoints, autograd's own threads begin backward passes inside the real one.
  const bool runs_loop = progress.is_main_thread || progress.source != StepSource::kNone ||
                         progress.phases_begun[static_cast<size_t>(Phase::kLoading)] > 0;
  const uint32_t run = JoinTrainingRun();
  if (run == 0 || !progress.has_edge || !runs_loop) return;
  const bool is_whole = progress.edge_run == run;
  const planetrace_arg cut = CutAtStart();
  Emit(abi::RecordType::kInstant, Track::kPhases, Name::Interned("forward"),
       is_whole ? progress.edge_ticks : TrainingRunStartTicks(), is_whole ? Args() : Args(&cut, 1));
}

bool IsMarked(StepSource source) {
  return source == StepSource::kMarker || source == StepSource::kNumberedRange;
}

// Whether a step that `source` has found is the thread's next.
bool GivesNextStep(LoopThread& loop, StepSource source) {
  LoopProgress& progress = loop.progress;
  if (source >= progress.source) return true;
  const bool lacks_marker = IsMarked(progress.source) && !loop.step.is_open();
  return lacks_marker && source != StepSource::kAnyJit &&
         ++progress.unmarked_steps > kMostUnmarkedSteps;
}

// These are the values of the stat `origin`.
const char* OriginOf(StepSource source) {
  if (source == StepSource::kMarker) return "marker";
  if (source == StepSource::kNumberedRange) return "numbered_range";
  return source == StepSource::kOptimizer ? "optimizer" : "jit";
}

// `cut` says why the step is not whole, or is null.
void CloseStep(LoopThread& loop, const char* cut) {
  if (!loop.step.is_open()) return;
  const uint32_t earlier_mark = std::exchange(loop.progress.stall_mark, StallMark());
  if (cut == nullptr && StalledSince(earlier_mark)) cut = "delayed by planetrace";
  if (cut == nullptr) return loop.step.Close(Track::kSteps);
  const planetrace_arg arg = TextArg("cut", cut);
  loop.step.Close(Track::kSteps, {&arg, 1});
}

// `ends_iteration` says whether the step that is open, if there is one, is whole.
void BeginNextStep(LoopThread& loop, StepSource source, bool ends_iteration,
                   EventDescription& step) {
  if (loop.progress.source == StepSource::kNone) loop.progress.stall_mark = StallMark();
  const bool is_whole = ends_iteration && source == loop.progress.source;
  CloseStep(loop, is_whole ? nullptr : "not one iteration");
  step.labels[0] = {"origin", OriginOf(source)};
  if (counts_from_capture && !IsMarked(source)) step.labels[1] = {"counted_from", "capture"};
  loop.step.Open(Track::kSteps, step);
  loop.progress.source = source;
  loop.progress.unmarked_steps = 0;
  shows_training.store(true, std::memory_order_relaxed);
  PassStepGate();
}

}  // namespace

bool BeginPhase(Phase phase) {
  LoopThread* loop = OwnLoopUnlessCompiling();
  const auto index = static_cast<size_t>(phase);
  if (loop == nullptr || loop->phases[index].is_open()) return false;
  if (phase == Phase::kBackward) {
    shows_training.store(true, std::memory_order_relaxed);
    WriteForwardPhase(loop->progress);
  }
  loop->phases[index].Open(Track::kPhases, {.name = kPhaseNames[index],
                                            .number_key = "count",
                                            .number = loop->progress.phases_begun[index]++});
  NoteEdge(loop->progress);
  return true;
}

void EndPhase(Phase phase) {
  if (own_loop == nullptr) return;
  own_loop->phases[static_cast<size_t>(phase)].Close(Track::kPhases);
  NoteEdge(own_loop->progress);
}

void EndOptimizerStep(CalleeId optimizer) {
  if (own_loop == nullptr) return;
  EndPhase(Phase::kOptimizer);
  Pacer& pacer = own_loop->progress.optimizers;
  const Pacer::Outcome outcome = pacer.OnCall(optimizer);
  if (outcome == Pacer::Outcome::kSameStep || !GivesNextStep(*own_loop, StepSource::kOptimizer)) {
    return;
  }
  EventDescription step{.name = "step", .number = pacer.steps()};
  BeginNextStep(*own_loop, StepSource::kOptimizer, outcome == Pacer::Outcome::kNextStep, step);
  NoteEdge(own_loop->progress);
}

void OnJitCalled(StepSource source, void* function,
                 void (*describe)(void* function, EventDescription& step)) {
  LoopThread* loop = OwnLoopUnlessCompiling();
  if (loop == nullptr) return;
  const bool is_any = source == StepSource::kAnyJit;
  Pacer& pacer = is_any ? loop->progress.any_jits : loop->progress.training_jits;
  const Pacer::Outcome outcome = pacer.OnCall(reinterpret_cast<uintptr_t>(function));
  const bool is_unproven =
      is_any && loop->progress.source != source && pacer.steps_of_pacer() < kJitCallsForSteps;
  if (outcome == Pacer::Outcome::kSameStep || is_unproven || !GivesNextStep(*loop, source)) return;
  EventDescription step{.number = pacer.steps()};
  describe(function, step);
  BeginNextStep(*loop, source, outcome == Pacer::Outcome::kNextStep, step);
}

bool BeginMarkedStep(StepSource source, std::string_view name, int64_t number) {
  LoopThread* loop = OwnLoopUnlessCompiling();
  if (loop == nullptr || !GivesNextStep(*loop, source)) return false;
  EventDescription step{.number = number};
  step.SetText(name);
  BeginNextStep(*loop, source, /*ends_iteration=*/false, step);
  NoteEdge(loop->progress);
  return true;
}

void EndMarkedStep() {
  if (own_loop == nullptr || !IsMarked(own_loop->progress.source)) return;
  CloseStep(*own_loop, nullptr);
}

bool ShowsTraining() { return shows_training; }

bool BeginCompilation(const EventDescription& description) {
  LoopThread* loop = OwnLoopUnlessCompiling();
  if (loop != nullptr) loop->compilation.Open(Track::kPauses, description);
  return loop != nullptr;
}

void EndCompilation(Args args) {
  if (own_loop != nullptr) own_loop->compilation.Close(Track::kPauses, args);
}

void CountStepsFromCapture() { counts_from_capture = true; }

void AnnounceOpenLoopEvents() {
  for (LoopThread* loop = loop_threads; loop != nullptr; loop = loop->next) {
    const uint32_t thread_id = loop->thread_id;
    if (thread_id == 0) continue;
    loop->step.Announce(Track::kSteps, thread_id);
    // The outer one first: an optimizer's closure may load a batch and run a backward pass.
    for (size_t i = kPhaseCount; i-- > 0;) loop->phases[i].Announce(Track::kPhases, thread_id);
    loop->compilation.Announce(Track::kPauses, thread_id);
  }
}

void ResetLoopsAfterFork() {
  ResetStepGateAfterFork();
  shows_training = false;
  own_loop = nullptr;
  for (LoopThread* loop = loop_threads; loop != nullptr; loop = loop->next) {
    loop->step.Forget();
    for (LoopEvent& phase : loop->phases) phase.Forget();
    loop->compilation.Forget();
    loop->thread_id = 0;
  }
}

}  // namespace planetrace::agent
