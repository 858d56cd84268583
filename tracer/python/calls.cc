#include "tracer/python/calls.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>

#include "tracer/agent/names.h"
#include "tracer/agent/system.h"
#include "tracer/python/frames.h"

namespace planetrace::agent {

__thread PythonThread* this_python_thread __attribute__((tls_model("initial-exec")));
std::atomic<uint32_t> call_epoch;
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

PythonThread* python_threads;
const void* stack_codes[PythonThread::kMaxOpen];
std::atomic<uint32_t> last_epoch;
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

void ReleaseRecord(PythonThread& thread, bool thread_has_ended) {
  ReleaseStandIn(*thread.writer, thread_has_ended);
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
  ReleaseRecord(*this_python_thread, /*thread_has_ended=*/true);
  this_python_thread = nullptr;
}

// Null if there is no memory.
PythonThread* RecordOf(uint32_t thread_id) {
  PythonThread* spare = nullptr;
  for (PythonThread* thread = python_threads; thread != nullptr; thread = thread->next) {
    if (thread->writer == nullptr) {
      spare = thread;
    } else if (thread->writer->stands_in_for == thread_id) {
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
  spare->epoch = ~0U;
  spare->generation = 0;
  spare->is_taken_over = false;
  spare->writer = NewStandIn(thread_id);
  return spare->writer == nullptr ? nullptr : spare;
}

void BeginCall(PythonThread& thread, const void* call, const Name& name) {
  if (thread.open == thread.capacity) GrowCalls(thread);
  if (thread.open < thread.capacity) thread.calls[thread.open] = call;
  ++thread.open;
  const WritingAs writing_as(*thread.writer);
  Begin(Track::kPython, name);
}

bool IsOfThisCapture(uint64_t cache) { return cache >> 32 == active.generation; }

// Ends and begins scopes until they are those of `stack`, which has the innermost first.
void MatchStack(PythonThread& thread, std::span<const void*> stack, const FrameReader& reader) {
  if (const uint32_t generation = active.generation; thread.generation != generation) {
    thread.generation = generation;
    thread.open = 0;
  }
  size_t unmatched = stack.size();
  uint32_t kept = 0;
  for (; kept < thread.open && kept < thread.capacity; ++kept) {
    if (thread.calls[kept] == PythonThread::kBuiltin) continue;
    if (unmatched == 0 || thread.calls[kept] != stack[unmatched - 1]) break;
    --unmatched;
  }
  EndCallsFrom(thread, kept);
  while (unmatched > 0) {
    const void* code = stack[--unmatched];
    FunctionName name;
    reader.NameOf(code, name);
    BeginCall(thread, code, Name::Interned(name));
  }
}

}  // namespace

void StartRecordingCalls() {
  if (!has_python_thread_key) {
    has_python_thread_key = pthread_key_create(&python_thread_key, OnPythonThreadExit) == 0;
  }
  call_epoch = ++last_epoch;
}

void StopRecordingCalls() {
  call_epoch = 0;
  const RecordsLock lock;
  for (PythonThread* thread = python_threads; thread != nullptr; thread = thread->next) {
    if (thread->writer == nullptr || thread->is_taken_over) continue;
    ReleaseRecord(*thread, /*thread_has_ended=*/false);
  }
}

void RecheckStacks() {
  if (uint32_t epoch = call_epoch; epoch != 0)
    call_epoch.compare_exchange_strong(epoch, ++last_epoch);
}

bool RecordAllStacks() {
  const FrameReader threads(FrameReader::Gil::kNotHeld);
  if (threads.Field<int>(&python.layout.minor, 0) == 0) return false;
  threads.ForEachThread([](const PyThreadState* state) {
    if (!Recording()) {
      return ReportLoss("the window closed before every Python stack was read: capture for longer");
    }
    FrameReader::Cache cache;
    const FrameReader reader(cache);
    const uint32_t thread_id = reader.ThreadIdOf(state);
    const RecordsLock lock;
    const std::span<const void*> stack = reader.StackOf(state, stack_codes);
    PythonThread* thread = thread_id == 0 || stack.empty() ? nullptr : RecordOf(thread_id);
    if (thread != nullptr && thread->generation != active.generation) {
      MatchStack(*thread, stack, reader);
    }
  });
  return true;
}

void ResetCallsAfterFork() {
  call_epoch = 0;
  pthread_mutex_init(&RecordsLock::mutex, nullptr);
  this_python_thread = nullptr;
  for (PythonThread* thread = python_threads; thread != nullptr; thread = thread->next) {
    thread->writer = nullptr;
  }
}

PythonThread* JoinCalls() {
  const uint32_t epoch = call_epoch;
  // A child of a bare clone has no capture, and may have the lock of a thread that it lacks.
  if (epoch == 0 || active.generation == 0) return nullptr;
  const KeepErrno keep_errno;
  const RecordsLock lock;
  PythonThread* thread = this_python_thread != nullptr ? this_python_thread : RecordOf(ThreadId());
  if (thread == nullptr) {
    ReportLoss("a thread's Python calls are missing, since the process could map no more memory");
    return nullptr;
  }
  this_python_thread = thread;
  if (has_python_thread_key) pthread_setspecific(python_thread_key, thread);
  thread->is_taken_over = true;
  thread->epoch = epoch;
  const FrameReader reader(FrameReader::Gil::kHeld);
  MatchStack(*thread, reader.StackOf(python.current_thread(), stack_codes), reader);
  return thread;
}

void BeginFunctionSlowly(PythonThread& thread, const void* code) {
  const KeepErrno keep_errno;
  uint64_t uncached = 0;
  CachedFunction* function = CacheFunction(FunctionKey::Of(code));
  uint64_t& cache = function != nullptr ? function->cache : uncached;
  if (IsOfThisCapture(cache)) return BeginCall(thread, code, Name::Cached("", cache));
  FunctionName name;
  FrameReader(FrameReader::Gil::kHeld).NameOf(code, name);
  BeginCall(thread, code, Name::Cached(name, cache));
}

void BeginBuiltinSlowly(PythonThread& thread, const PyMethodDef& definition) {
  BuiltinName& name = BuiltinNameOf(definition);
  if (name.definition != &definition || name.text != definition.name ||
      name.function != definition.function) {
    name = {&definition, definition.name, definition.function, 0};
  }
  char text[256] = "";
  if (!IsOfThisCapture(name.cache)) snprintf(text, sizeof text, "<built-in> %s", definition.name);
  BeginCall(thread, PythonThread::kBuiltin, Name::Cached(text, name.cache));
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
