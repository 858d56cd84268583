#include "tracer/stacks/python_stacks.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <new>
#include <type_traits>

#include "tracer/stacks/python_functions.h"
#include "tracer/stacks/python_thread_names.h"
#include "tracer/stacks/python_threads.h"
#include "tracer/stacks/python_walker.h"

namespace planetrace::stacks {

// It has a mapping of its own, most of whose pages are never touched.
struct PythonStacks::Readers {
  Readers(ProcessMemory memory, const PythonRuntime& described, RecordSink& sink)
      : runtime(described),
        threads(memory, runtime),
        names(memory, runtime, sink),
        functions(memory, runtime, sink),
        walker(memory, runtime.layout, functions) {}

  const PythonRuntime runtime;
  bool is_layout_confirmed = false;
  bool has_remarked_on_threads = false;
  uint64_t ticks = 0;
  PythonThreads threads;
  PythonThreadNames names;
  PythonFunctions functions;
  PythonWalker walker;
  abi::PythonFrame frames[abi::kMaxPythonFrames];
};

PythonStacks::~PythonStacks() { Detach(); }

void PythonStacks::Detach() {
  static_assert(std::is_trivially_destructible_v<Readers>);
  if (readers_ != nullptr) munmap(readers_, sizeof(Readers));
  readers_ = nullptr;
  support_ = Support::kUnsupported;
}

PythonStacks::Support PythonStacks::Attach(const SymbolSource& symbols) {
  if (support_ != Support::kAbsent) return support_;
  PythonRuntime runtime = {};
  support_ = DescribePython(memory_, symbols, runtime);
  if (support_ == Support::kAbsent) return support_;
  if (char byte = 0; !memory_.Read(runtime.types.code, &byte, 1)) {
    sink_.Remark(memory_.is_this_process()
                     ? "samples have no Python stacks, because the job may not call "
                       "process_vm_readv: allow it in the job's seccomp profile"
                     : "samples have no Python stacks, because the process's memory could not be "
                       "read: it may have ended");
    return support_ = Support::kUnsupported;
  }
  if (support_ == Support::kUnsupported) {
    char text[256];
    snprintf(text, sizeof text,
             "samples have no Python stacks, because Python %s%s is not supported: use %s",
             runtime.version, runtime.build, kSupportedPythons);
    sink_.Remark(text);
    return support_;
  }
  void* mapping =
      mmap(nullptr, sizeof(Readers), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    sink_.Remark("samples have no Python stacks, because the process could map no more memory");
    return support_ = Support::kUnsupported;
  }
  // A forked child has no thread that would ever unmap it.
  madvise(mapping, sizeof(Readers), MADV_DONTFORK);
  readers_ = new (mapping) Readers(memory_, runtime, sink_);
  ConfirmLayout();
  return support_;
}

bool PythonStacks::ConfirmLayout() {
  if (readers_->is_layout_confirmed) return true;
  const LayoutCheck check = CheckPythonLayout(memory_, readers_->runtime);
  readers_->is_layout_confirmed = check == LayoutCheck::kRight;
  if (check != LayoutCheck::kWrong) return true;
  char text[256];
  snprintf(text, sizeof text,
           "samples have no Python stacks, because this build of Python %s lays out its structures "
           "unlike the usual ones: use a standard build, or Python 3.13 or later",
           readers_->runtime.version);
  sink_.Remark(text);
  Detach();
  return false;
}

void PythonStacks::BeginTick() {
  constexpr uint64_t kTicksBetweenFullListings = 128;
  if (readers_ == nullptr || !ConfirmLayout()) return;
  PythonThreads& threads = readers_->threads;
  if (++readers_->ticks % kTicksBetweenFullListings == 0) threads.ListAllNextTime();
  threads.Update();
  readers_->names.Write(threads);
  if (!readers_->has_remarked_on_threads) readers_->has_remarked_on_threads = RemarkOnThreads();
}

bool PythonStacks::RemarkOnThreads() {
  const std::span<const PythonThreads::State> states = readers_->threads.states();
  if (readers_->threads.has_too_many()) {
    char text[128];
    snprintf(text, sizeof text, "only %zu of the process's threads have Python stacks in samples",
             states.size());
    sink_.Remark(text);
    return true;
  }
  // Only for 3.10 does a thread's id have to come from libc's structures.
  const auto lacks_id = [](const PythonThreads::State& state) { return state.thread_id == 0; };
  if (readers_->runtime.layout.minor > 10 || memory_.is_this_process() || states.empty() ||
      !readers_->is_layout_confirmed || !std::ranges::all_of(states, lacks_id)) {
    return false;
  }
  sink_.Remark(
      "samples have no Python stacks, because the threads of Python 3.10 can be told apart from "
      "outside only with glibc: use Python 3.11 or later");
  return true;
}

uint32_t PythonStacks::GilHolder(uintptr_t futex) {
  if (readers_ == nullptr) return 0;
  return readers_->threads.GilHolder(readers_->threads.GilAround(futex));
}

bool PythonStacks::IsGilFutex(uintptr_t address) const {
  return readers_ != nullptr && readers_->threads.GilAround(address) != 0;
}

PythonStacks::Failure PythonStacks::AppendStackOf(const PythonThreads::State& state, Stack& stack) {
  // Each try finds all the functions that have been replaced, so it is rare to need a third.
  constexpr int kTries = 4;
  PythonFunctions& functions = readers_->functions;
  PythonWalker& walker = readers_->walker;
  abi::PythonFrame* const start = readers_->frames + stack.frames.size();
  for (int tries = 0; tries < kTries; ++tries) {
    // The frames that `stack` has already must keep their ids.
    if (stack.frames.empty()) functions.MakeRoom();
    if (!walker.Walk(state)) break;
    bool lacks_outer_frames = walker.lacks_outer_frames();
    abi::PythonFrame* end = start;
    for (size_t i = walker.frames().size(); i-- > 0;) {
      const PythonWalker::Frame& frame = walker.frames()[i];
      if (functions.HeaderOf(frame.function).is_shim()) continue;
      if (end == std::end(readers_->frames)) {
        lacks_outer_frames = true;
        break;
      }
      *end++ = {frame.function, frame.header.is_entry, frame.offset};
    }
    const PythonFunctions::Outcome outcome = functions.Confirm({start, end});
    if (outcome == PythonFunctions::Outcome::kNoRoom) return Failure::kNoRoom;
    if (outcome == PythonFunctions::Outcome::kConfirmed) {
      stack = {{readers_->frames, end}, stack.lacks_outer_frames || lacks_outer_frames};
      return Failure::kNone;
    }
  }
  return Failure::kTorn;
}

// A thread has several states if it has entered several interpreters. The main one's is then the
// outermost.
PythonStacks::Failure PythonStacks::ReadKnownStates(uint32_t thread_id, Stack& stack) {
  // Before 3.13, a subinterpreter's code may run on one thread with the state of another. Such a
  // state counts only for a thread that is not in the main interpreter.
  const bool joins_interpreters = readers_->runtime.layout.minor >= 13;
  constexpr int kMostStatesOfAThread = 16;
  int states_read = 0;
  stack = {};
  for (const bool is_first_pass : {true, false}) {
    const bool wants_main = is_first_pass != joins_interpreters;
    for (const PythonThreads::State& state : readers_->threads.states()) {
      if (state.thread_id != thread_id ||
          (state.interpreter == readers_->threads.main_interpreter()) != wants_main) {
        continue;
      }
      if (++states_read > kMostStatesOfAThread) return Failure::kTorn;
      const Failure failure = AppendStackOf(state, stack);
      if (failure != Failure::kNone || (!joins_interpreters && !stack.frames.empty())) {
        return failure;
      }
    }
  }
  return Failure::kNone;
}

PythonStacks::Failure PythonStacks::Read(uint32_t thread_id, Stack& stack) {
  stack = {};
  if (readers_ == nullptr || thread_id == 0) return Failure::kNone;
  Failure failure = ReadKnownStates(thread_id, stack);
  if (failure == Failure::kNoRoom || (failure == Failure::kNone && !stack.frames.empty())) {
    return failure;
  }
  // The thread may have entered Python since the tick began, and if it then blocks, it is not read
  // again. Or its state has been freed with frames still in it, as finalization does.
  if (failure == Failure::kTorn) readers_->threads.ListAllNextTime();
  if (readers_->threads.Update()) failure = ReadKnownStates(thread_id, stack);
  if (failure != Failure::kNone) stack = {};
  return failure;
}

}  // namespace planetrace::stacks
