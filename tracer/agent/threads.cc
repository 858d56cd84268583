#include "tracer/agent/threads.h"

#include <sys/prctl.h>
#include <sys/stat.h>

#include "tracer/agent/system.h"
#include "tracer/stacks/sampler.h"

namespace planetrace::agent {
namespace {

// What glibc gives a thread under `ulimit -s unlimited`, so every library must do with it. glibc
// keeps the stacks of ended threads mapped, where they count against the job's `ulimit -v`.
constexpr size_t kStackBytes = 2 << 20;

// The low half counts the agent's threads. The high half counts changes, so that a reader can tell
// that none came between two looks.
constexpr uint64_t kOneChange = uint64_t{1} << 32;
std::atomic<uint64_t> own_threads;

// Its destructor also runs when Python ends one of our threads with pthread_exit.
pthread_key_t own_thread_key;
pthread_once_t own_thread_key_once = PTHREAD_ONCE_INIT;
bool has_own_thread_key;

struct ThreadStart {
  void (*run)(void*);
  void* argument;
  Watched<uint32_t> was_read;
};

void* RunOwnThread(void* pointer) {
  auto& start = *static_cast<ThreadStart*>(pointer);
  const auto run = start.run;
  void* const argument = start.argument;
  // pthread_setname_np would open a file, if another thread called it for this one.
  prctl(PR_SET_NAME, stacks::kAgentThreadName);
  if (pthread_setspecific(own_thread_key, &own_threads) == 0) own_threads += kOneChange + 1;
  start.was_read.Set(1);
  run(argument);
  return nullptr;
}

}  // namespace

bool StartThread(void (*run)(void*), void* argument, pthread_t* joinable) {
  pthread_once(&own_thread_key_once, [] {
    const auto uncount = [](void* /*unused*/) { own_threads += kOneChange - 1; };
    has_own_thread_key = pthread_key_create(&own_thread_key, uncount) == 0;
  });
  if (!has_own_thread_key) return false;
  const AllSignalsBlocked blocked;
  ThreadStart start{run, argument};
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_t thread{};
  int error = pthread_create(&thread, &attributes, RunOwnThread, &start);
  // The job's thread-local variables live on each stack, and may need a larger one.
  if (error == EINVAL) error = pthread_create(&thread, nullptr, RunOwnThread, &start);
  pthread_attr_destroy(&attributes);
  if (error != 0) return false;
  start.was_read.WaitUntil([](uint32_t was_read) { return was_read != 0; }, kNeverMs);
  if (joinable != nullptr) {
    *joinable = thread;
  } else {
    pthread_detach(thread);
  }
  return true;
}

std::optional<int> CountAllThreads() {
  // The folder has a link for each thread, and two of its own. Reading that takes no descriptor.
  struct stat tasks {};
  if (stat("/proc/self/task", &tasks) != 0) return std::nullopt;
  return static_cast<int>(tasks.st_nlink) - 2;
}

std::optional<int> CountJobThreads() {
  while (true) {
    const uint64_t own = own_threads;
    const std::optional<int> all = CountAllThreads();
    if (!all) return std::nullopt;
    if (own == own_threads) return *all - static_cast<int>(own % kOneChange);
  }
}

void ResetThreadsAfterFork() { own_threads = 0; }

}  // namespace planetrace::agent
