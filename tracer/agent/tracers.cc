#include "tracer/agent/tracers.h"

#include <malloc.h>
#include <sys/resource.h>

#include <cstdarg>
#include <cstdio>

#include "tracer/agent/descriptor_table.h"
#include "tracer/agent/keeper.h"
#include "tracer/agent/notes.h"
#include "tracer/agent/system.h"
#include "tracer/agent/threads.h"
#include "tracer/agent/tracer_run.h"
#include "tracer/cuda/cuda_tracer.h"
#include "tracer/distributed/distributed_tracer.h"
#include "tracer/nccl/nccl_tracer.h"
#include "tracer/python/python_tracer.h"
#include "tracer/sampler/sample_tracer.h"
#include "tracer/torch/torch_tracer.h"
#include "tracer/training/training_tracer.h"

namespace planetrace::agent {
namespace {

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

bool StartTracerThread(TracerThread& thread) {
  const auto serve = [](void* pointer) { static_cast<TracerThread*>(pointer)->Serve(); };
  if (!thread.tracer().has_own_descriptors) return StartThreadForJob(serve, &thread);
  SpareAddressSpace();
  bool has_started = false;
  RunOnKeeper([&] { has_started = StartThreadWithOwnDescriptors(serve, &thread); });
  return has_started;
}

constinit TracerRun tracer_runs[] = {
    {kCudaTracer, StartTracerThread},   {kDistributedTracer, StartTracerThread},
    {kNcclTracer, StartTracerThread},   {kPythonTracer, StartTracerThread},
    {kTorchTracer, StartTracerThread},  {kTrainingTracer, StartTracerThread},
    {kSampleTracer, StartTracerThread},
};

std::atomic<bool> is_exit_flushed;  // Several exit handlers ask, and one wait is enough.

}  // namespace

void Findings::Add(std::string_view level, const char* format, ...) {
  char text[768];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  message_.Add(level, text);
}

bool StopIsOrdered(Source source) {
  for (const TracerRun& run : tracer_runs) {
    if (run.tracer().source == source) return run.StopIsOrdered();
  }
  return false;
}

bool StartThreadForJob(void (*run)(void*), void* argument) {
  SpareAddressSpace();
  bool has_started = false;
  RunOnKeeper([&] { has_started = StartThread(run, argument); });
  return has_started;
}

std::span<TracerRun> AllTracerRuns() { return tracer_runs; }

void FlushTracersAtExit() {
  constexpr int64_t kExitPatienceMs = 2000;
  if (is_exit_flushed.exchange(true)) return;
  const int64_t deadline_ms = NowMs() + kExitPatienceMs;
  for (TracerRun& run : tracer_runs) {
    const Tracer& tracer = run.tracer();
    if (tracer.must_stop_before_exit == nullptr || !tracer.must_stop_before_exit()) continue;
    // One that is attaching or stopping right now is waited for as well.
    if (run.Retire(deadline_ms)) continue;
    ReportLoss(tracer.source,
               "the process exited before the %s tracer could hand over its last events",
               tracer.name);
  }
}

void InspectTracers(Findings& findings) {
  for (const TracerRun& run : tracer_runs) {
    const Tracer& tracer = run.tracer();
    if (run.Hangs(NowMs())) {
      findings.Add(abi::field::kProblem, "%s: it hangs from an earlier capture: restart the job",
                   tracer.name);
    } else if (tracer.inspect != nullptr && tracer.has_own_descriptors) {
      tracer.inspect(findings);
    } else if (tracer.inspect != nullptr) {
      RunOnKeeper([&] { tracer.inspect(findings); });
    }
  }
}

void ResetTracersAfterFork() {
  is_exit_flushed = false;
  for (TracerRun& run : tracer_runs) {
    run.ResetAfterFork();
    if (run.tracer().after_fork != nullptr) run.tracer().after_fork();
  }
}

bool AnyTracerStartsTheAgent() {
  for (const TracerRun& run : tracer_runs) {
    const auto starts = run.tracer().starts_the_agent;
    if (starts != nullptr && starts()) return true;
  }
  return false;
}

}  // namespace planetrace::agent
