#include "tracer/python/calls.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "tracer/agent/names.h"
#include "tracer/agent/system.h"
#include "tracer/python/frames.h"
#include "tracer/python/greenlets.h"

namespace planetrace::agent {

__thread PythonThread* this_python_thread __attribute__((tls_model("initial-exec")));
std::atomic<uint32_t> current_stack_check;
BuiltinName builtin_names[4096];

namespace {

// Guards the list, `stack_codes`, and each record that its thread has not taken over.
class RecordsLock {
 public:
  RecordsLock() { pthread_mutex_lock(&mutex); }
  RecordsLock(const RecordsLock&) = delete;
  RecordsLock& operator=(const RecordsLock&) = delete;
  ~RecordsLock() { pthread_mutex_unlock(&mutex); }

  static inline pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
};

constexpr uint32_t kNoStackCheck = ~0U;

PythonThread* python_threads;
const void* stack_codes[PythonThread::kMaxOpen];
std::atomic<uint32_t> last_stack_check;
std::atomic<uint32_t> current_start;      // Counts each start of the tracer.
std::atomic<bool> gil_has_changed_hands;  // Since calls were last recorded.
bool has_greenlets;
pthread_key_t python_thread_key;
bool has_python_thread_key;

void ShrinkCalls(PythonThread& thread) {
  if (thread.capacity > std::size(thread.first_calls)) {
    munmap(thread.calls, thread.capacity * sizeof(void*));
  }
  thread.calls = thread.first_calls;
  thread.capacity = std::size(thread.first_calls);
}

// If there is no memory, deeper calls are recorded but no longer checked against their ends.
void GrowCalls(PythonThread& thread) {
  const KeepErrno keep_errno;
  const uint32_t capacity = std::min(4 * thread.capacity, PythonThread::kMaxOpen);
  if (capacity == thread.capacity) return;
  auto* calls = static_cast<const void**>(MapPrivate(capacity * sizeof(void*)));
  if (calls == nullptr) return;
  std::copy_n(thread.calls, thread.capacity, calls);
  ShrinkCalls(thread);
  thread.calls = calls;
  thread.capacity = capacity;
}

void ReleaseRecord(PythonThread& thread) {
  ReleaseStandIn(*thread.writer);
  thread.writer = nullptr;
  ShrinkCalls(thread);
}

void OnPythonThreadExit(void* value) {
  if (value != this_python_thread) return;  // It is the parent's, from before a fork.
  if (ThreadState& writer = *this_python_thread->writer; writer.generation == active.generation) {
    const WritingAs writing_as(writer);
    WriteOwnThreadName();
  }
  const RecordsLock lock;
  ReleaseRecord(*this_python_thread);
  this_python_thread = nullptr;
}

// Null if there is no memory.
PythonThread* RecordOf(uint32_t thread_id) {
  PythonThread* spare = nullptr;
  for (PythonThread* thread = python_threads; thread != nullptr; thread = thread->next) {
    if (thread->writer == nullptr) {
      spare = thread;
    } else if (thread->writer->stands_in_for == thread_id && !thread->is_replaced) {
      return thread;
    }
  }
  if (spare == nullptr) {
    spare = static_cast<PythonThread*>(MapPrivate(sizeof(PythonThread)));
    if (spare == nullptr) return nullptr;
    spare->next = python_threads;
    python_threads = spare;
  }
  ShrinkCalls(*spare);
  spare->open = 0;
  spare->stack_check = spare->greenlet_check = kNoStackCheck;
  spare->start = 0;
  spare->is_taken_over = spare->is_replaced = false;
  spare->writer = NewStandIn(thread_id);
  return spare->writer == nullptr ? nullptr : spare;
}

// `name_in(epoch)` gives the name. It runs while the writer is held, so the epoch cannot change
// between its look at a cache and the record.
template <typename NameInEpoch>
void BeginCall(PythonThread& thread, const void* call, NameInEpoch name_in) {
  if (thread.open == thread.capacity) GrowCalls(thread);
  if (thread.open < thread.capacity) thread.calls[thread.open] = call;
  ++thread.open;
  const WritingAs writing_as(*thread.writer);
  const Writer writer;
  Begin(writer, Track::kPython, writer ? name_in(writer.epoch()) : Name());
}

bool ThreadHasEnded(uint32_t thread_id) {
  // This is how the kernel numbers a thread's CPU clock, which exists for as long as the thread.
  const auto clock = static_cast<clockid_t>(~thread_id << 3 | 6);
  timespec unused{};
  return clock_gettime(clock, &unused) != 0;
}

// Ends and begins scopes until they are those of `stack`.
void MatchStack(PythonThread& thread, const FrameReader::Stack& stack, const FrameReader& reader) {
  if (const uint32_t start = current_start; thread.start != start) {
    thread.start = start;
    thread.open = 0;
    thread.outermost_frame = nullptr;
    const WritingAs writing_as(*thread.writer);
    ForgetOpenScopes(Track::kPython);
  }
  size_t unmatched = stack.codes.size();
  uint32_t kept = 0;
  for (; kept < thread.open && kept < thread.capacity; ++kept) {
    if (thread.calls[kept] == PythonThread::kBuiltin) continue;
    if (unmatched == 0 || thread.calls[kept] != stack.codes[unmatched - 1]) break;
    --unmatched;
  }
  EndCallsFrom(thread, kept);
  while (unmatched > 0) {
    const void* code = stack.codes[--unmatched];
    if (reader.holds_gil()) {
      BeginFunctionSlowly(thread, code);
      continue;
    }
    FunctionName name;
    reader.NameOf(code, name);
    BeginCall(thread, code, [&name](uint32_t /*epoch*/) { return Name::Interned(name); });
  }
}

// Two greenlets may run the same functions, but share no call.
void EndCallsOfOtherGreenlet(PythonThread& thread, const FrameReader::Stack& stack) {
  const bool is_other = thread.start == current_start && thread.outermost_frame != nullptr &&
                        thread.outermost_frame != stack.outermost_frame;
  if (is_other) EndCallsFrom(thread, 0);
}

// Without the GIL. False if the thread has no stack, or has recorded it itself.
bool RecordStackOf(const PyThreadState* state) {
  stacks::ProcessMemory::Cache cache;
  const FrameReader reader(cache);
  const uint32_t thread_id = reader.ThreadIdOf(state);
  const RecordsLock lock;
  const FrameReader::Stack stack = reader.StackOf(state, stack_codes);
  PythonThread* thread = thread_id == 0 || stack.codes.empty() ? nullptr : RecordOf(thread_id);
  if (thread == nullptr || thread->start == current_start) return false;
  if (thread->is_taken_over && !gil_has_changed_hands) {
    thread->is_replaced = true;
    thread = RecordOf(thread_id);
    if (thread == nullptr) return false;
  }
  MatchStack(*thread, stack, reader);
  return true;
}

}  // namespace

void StartRecordingCalls() {
  if (!has_python_thread_key) {
    has_python_thread_key = pthread_key_create(&python_thread_key, OnPythonThreadExit) == 0;
  }
  ++current_start;
  current_stack_check = ++last_stack_check;
}

void StopRecordingCalls() {
  current_stack_check = 0;
  gil_has_changed_hands = false;
  const RecordsLock lock;
  for (PythonThread* thread = python_threads; thread != nullptr; thread = thread->next) {
    if (thread->writer == nullptr || thread->is_taken_over) continue;
    // A thread that has made no call will not release its record when it ends. One that lives keeps
    // its writer for the next start, or the daemon would have a new one to track after every
    // restart.
    if (ThreadHasEnded(thread->writer->stands_in_for)) {
      ReleaseRecord(*thread);
    } else {
      RestStandIn(*thread->writer);
      ShrinkCalls(*thread);
    }
  }
}

void NoteGilHandover() { gil_has_changed_hands = true; }

void RecheckStacks() {
  if (uint32_t check = current_stack_check; check != 0) {
    current_stack_check.compare_exchange_strong(check, ++last_stack_check);
  }
}

uint64_t RecordAllStacks() {
  const FrameReader reader(FrameReader::Gil::kNotHeld);
  if (reader.Field<int>(&python.layout.minor, 0) == 0) {
    ReportLastingLoss(
        Source::kPython,
        "the stacks of Python threads that make no call are missing, because the job may not call "
        "process_vm_readv: allow it in the job's seccomp profile");
    return 0;
  }
  // Reading stacks takes long enough for threads to end meanwhile, so all are listed first.
  constexpr int kTries = 100;
  static const PyThreadState* states[stacks::kMostThreadStates];
  size_t count = 0;
  const auto list = [&] {
    count = 0;
    return reader.ForEachThread([&](const PyThreadState* state) { states[count++] = state; });
  };
  bool is_listed = list();
  for (int tries = 1; !is_listed && tries < kTries; ++tries) {
    usleep(1000);
    is_listed = list();
  }
  if (!is_listed) {
    ReportLastingLoss(Source::kPython,
                      "the stacks of Python threads that make no call are missing, because threads "
                      "came and went too fast to be listed: capture again");
    return 0;
  }
  uint64_t last_ticks = 0;
  for (const PyThreadState* state : std::span(states, count)) {
    if (!RecordStackOf(state)) continue;
    if (!Recording(Source::kPython)) return kStacksUnfinished;
    last_ticks = Ticks();
  }
  return last_ticks;
}

void ResetCallsAfterFork() {
  current_stack_check = 0;
  pthread_mutex_init(&RecordsLock::mutex, nullptr);
  this_python_thread = nullptr;
  for (PythonThread* thread = python_threads; thread != nullptr; thread = thread->next) {
    thread->writer = nullptr;
  }
}

bool IsInSameGreenlet(const PythonThread* thread) {
  // With no call open, the next one begins a stack whose outermost frame has yet to be noted.
  return thread != nullptr && thread->greenlet_check == current_stack_check && thread->open != 0 &&
         thread->context_version == ContextVersion();
}

void JoinCallsAtEntry(const void* code) {
  if (IsInSameGreenlet(this_python_thread)) return BeginFunctionSlowly(*this_python_thread, code);
  JoinCalls();  // It finds this frame on the stack.
}

PythonThread* JoinCalls() {
  if (IsInSameGreenlet(this_python_thread)) return this_python_thread;
  const uint32_t check = current_stack_check;
  // A child of a bare clone has no capture, and may have the lock of a thread that it lacks.
  if (check == 0 || active.generation == 0) return nullptr;
  const KeepErrno keep_errno;
  has_greenlets = has_greenlets || IsGreenletImported();
  const RecordsLock lock;
  if (this_python_thread != nullptr && this_python_thread->is_replaced) {
    ReleaseRecord(*std::exchange(this_python_thread, nullptr));
  }
  PythonThread* thread = this_python_thread != nullptr ? this_python_thread : RecordOf(ThreadId());
  if (thread == nullptr) {
    ReportLoss(Source::kPython,
               "a thread's Python calls are missing, since the process could map no more memory");
    return nullptr;
  }
  this_python_thread = thread;
  if (has_python_thread_key) pthread_setspecific(python_thread_key, thread);
  thread->is_taken_over = true;
  thread->stack_check = has_greenlets ? kNoStackCheck : check;
  thread->greenlet_check = has_greenlets ? check : kNoStackCheck;
  const FrameReader reader(FrameReader::Gil::kHeld);
  const FrameReader::Stack stack = reader.StackOf(python.current_thread(), stack_codes);
  if (has_greenlets) EndCallsOfOtherGreenlet(*thread, stack);
  MatchStack(*thread, stack, reader);
  thread->context_version = ContextVersion();
  thread->outermost_frame = has_greenlets ? stack.outermost_frame : nullptr;
  return thread;
}

void BeginFunctionSlowly(PythonThread& thread, const void* code) {
  const KeepErrno keep_errno;
  uint64_t uncached = 0;
  CachedFunction* function = CacheFunction(FunctionKey::Of(code));
  uint64_t& cache = function != nullptr ? function->cache : uncached;
  FunctionName name;
  BeginCall(thread, code, [&](uint32_t epoch) {
    if (IsCachedIn(epoch, cache)) return Name::Cached("", cache);
    FrameReader(FrameReader::Gil::kHeld).NameOf(code, name);
    if (!has_greenlets && IsGreenletsModule(name)) {
      has_greenlets = true;
      RecheckStacks();
    }
    return Name::Cached(name, cache);
  });
}

void BeginBuiltinSlowly(PythonThread& thread, const PyMethodDef& definition) {
  BuiltinName& name = BuiltinNameOf(definition);
  if (name.definition != &definition || name.text != definition.name ||
      name.function != definition.function) {
    name = {&definition, definition.name, definition.function, 0};
  }
  char text[256];
  BeginCall(thread, PythonThread::kBuiltin, [&](uint32_t epoch) {
    if (IsCachedIn(epoch, name.cache)) return Name::Cached("", name.cache);
    snprintf(text, sizeof text, "<built-in> %s", definition.name);
    return Name::Cached(text, name.cache);
  });
}

void EndCallsFrom(PythonThread& thread, uint32_t depth) {
  const WritingAs writing_as(*thread.writer);
  for (; thread.open > depth; --thread.open) Pop(Track::kPython);
}

void EndFunctionSlowly(PythonThread& thread, const void* code) {
  if (thread.open > thread.capacity) return EndCallsFrom(thread, thread.open - 1);
  for (uint32_t depth = thread.open; depth-- > 0;) {
    if (thread.calls[depth] == code) return EndCallsFrom(thread, depth);
  }
}

}  // namespace planetrace::agent
