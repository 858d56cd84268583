#include "tracer/agent/tracers.h"

#include <malloc.h>
#include <sys/resource.h>

#include <cstdarg>
#include <cstdio>

#include "tracer/agent/events.h"
#include "tracer/agent/keeper.h"
#include "tracer/agent/system.h"
#include "tracer/agent/threads.h"
#include "tracer/cuda/cuda_tracer.h"
#include "tracer/nccl/nccl_tracer.h"
#include "tracer/python/python_tracer.h"
#include "tracer/torch/torch_tracer.h"

namespace planetrace::agent {
namespace {

constexpr int64_t kTickMs = 100;
constexpr int64_t kStartPatienceMs = 1000;
constexpr int64_t kStopPatienceMs = 4000;
constexpr int64_t kExitPatienceMs = 2000;

enum class Order : uint32_t { kPrepare, kStart, kStop };
enum class Progress : uint32_t { kIdle, kPreparing, kPrepared, kStarted };

struct Worker {
  const Tracer* tracer;
  Watched<Order> order;
  Watched<Progress> progress;
  std::atomic<bool> takes_part;

  bool Reaches(Progress goal, int64_t deadline_ms) const {
    return progress.WaitUntil(
        [goal](Progress now) { return now == Progress::kIdle || now >= goal; }, deadline_ms);
  }
  bool Stops(int64_t deadline_ms) const {
    return progress.WaitUntil([](Progress now) { return now == Progress::kIdle; }, deadline_ms);
  }
};

constinit Worker workers[] = {
    {&kCudaTracer},
    {&kNcclTracer},
    {&kPythonTracer},
    {&kTorchTracer},
};

std::atomic<bool> is_exit_flushed;  // Several exit handlers ask, and one wait is enough.

void Call(void (*step)()) {
  if (step != nullptr) step();
}

void RunWorker(void* argument) {
  Worker& worker = *static_cast<Worker*>(argument);
  const Tracer& tracer = *worker.tracer;
  Call(tracer.prepare);
  worker.progress.Set(Progress::kPrepared);
  worker.order.WaitUntil([](Order order) { return order != Order::kPrepare; }, kNeverMs);
  if (worker.order.Get() == Order::kStart) {
    Call(tracer.start);
    worker.progress.Set(Progress::kStarted);
    const auto is_stop = [](Order order) { return order == Order::kStop; };
    while (!worker.order.WaitUntil(is_stop, NowMs() + kTickMs)) Call(tracer.tick);
  }
  Call(tracer.stop);
  worker.progress.Set(Progress::kIdle);
}

void Launch(Worker& worker, const abi::Message& options) {
  const char* name = worker.tracer->name;
  if (worker.progress.Get() != Progress::kIdle) {
    return ReportLoss("the %s tracer still hangs from an earlier capture: restart the job", name);
  }
  if (!worker.tracer->wanted(options)) return;
  worker.order.Set(Order::kPrepare);
  worker.progress.Set(Progress::kPreparing);
  RunOnKeeper([&worker] { worker.takes_part = StartThread(RunWorker, &worker); });
  if (worker.takes_part) return;
  worker.progress.Set(Progress::kIdle);
  ReportLoss("the %s tracer could not start a thread: raise the job's limit on them", name);
}

// glibc reserves an arena of 64 MiB for each thread that uses the heap, as tracers and
// pthread_create do, and never gives it back. A job that is near its `ulimit -v` would run out of
// memory sooner, so there all threads that start from now on share the arenas that exist.
void SpareAddressSpace() {
  constexpr uint64_t kAmpleBytes = uint64_t{8} << 30;
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return;
  char text[32];
  uint64_t pages = 0;
  std::from_chars(text, text + ReadSmallFile("/proc/self/statm", text, sizeof text), pages);
  if (pages * getpagesize() + kAmpleBytes > limit.rlim_cur) mallopt(M_ARENA_MAX, 1);
}

}  // namespace

void Findings::Add(std::string_view level, const char* format, ...) {
  char text[768];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  message_.Add(level, text);
}

void PrepareTracers(const abi::Message& options, int64_t deadline_ms) {
  SpareAddressSpace();
  for (Worker& worker : workers) Launch(worker, options);
  for (const Worker& worker : workers) {
    if (worker.takes_part) worker.Reaches(Progress::kPrepared, deadline_ms);
  }
}

void StartTracers() {
  for (Worker& worker : workers) {
    if (!worker.takes_part) continue;
    if (worker.progress.Get() == Progress::kPreparing) {
      ReportLoss(
          "the %s tracer was still attaching when the window opened, so its first events are "
          "missing: capture again, or allow it longer with --prepare-timeout",
          worker.tracer->name);
    }
    worker.order.Replace(Order::kPrepare, Order::kStart);
  }
  const int64_t deadline_ms = NowMs() + kStartPatienceMs;
  for (const Worker& worker : workers) {
    if (worker.takes_part && worker.progress.Get() != Progress::kPreparing) {
      worker.Reaches(Progress::kStarted, deadline_ms);
    }
  }
}

void StopTracers() {
  for (Worker& worker : workers) worker.order.Set(Order::kStop);
  const int64_t deadline_ms = NowMs() + kStopPatienceMs;
  for (Worker& worker : workers) {
    if (!worker.takes_part.exchange(false) || worker.Stops(deadline_ms)) continue;
    ReportLoss("the %s tracer did not stop within 4 s, so its last events may be missing",
               worker.tracer->name);
  }
}

void FlushTracersAtExit() {
  if (is_exit_flushed.exchange(true)) return;
  const int64_t deadline_ms = NowMs() + kExitPatienceMs;
  for (Worker& worker : workers) {
    const auto must_stop = worker.tracer->must_stop_before_exit;
    // One that is attaching or stopping right now is waited for as well.
    if (must_stop == nullptr || !must_stop()) continue;
    worker.takes_part = false;
    worker.order.Set(Order::kStop);
    if (worker.Stops(deadline_ms)) continue;
    ReportLoss("the process exited before the %s tracer could hand over its last events",
               worker.tracer->name);
  }
}

void InspectTracers(Findings& findings) {
  for (const Worker& worker : workers) {
    if (!worker.takes_part && worker.progress.Get() != Progress::kIdle) {
      findings.Add(abi::field::kProblem, "%s: it hangs from an earlier capture: restart the job",
                   worker.tracer->name);
    } else if (worker.tracer->inspect != nullptr) {
      RunOnKeeper([&] { worker.tracer->inspect(findings); });
    }
  }
}

void ResetTracersAfterFork() {
  is_exit_flushed = false;
  for (Worker& worker : workers) {
    worker.takes_part = false;
    worker.progress.Set(Progress::kIdle);
  }
  for (const Worker& worker : workers) Call(worker.tracer->after_fork);
}

bool AnyTracerStartsTheAgent() {
  for (const Worker& worker : workers) {
    const auto starts = worker.tracer->starts_the_agent;
    if (starts != nullptr && starts()) return true;
  }
  return false;
}

}  // namespace planetrace::agent
