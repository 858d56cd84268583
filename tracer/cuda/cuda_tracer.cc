#include "tracer/cuda/cuda_tracer.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "tracer/agent/events.h"
#include "tracer/agent/identity.h"
#include "tracer/agent/libraries.h"
#include "tracer/agent/lifecycle.h"
#include "tracer/agent/system.h"
#include "tracer/agent/threads.h"
#include "tracer/cuda/activity_buffers.h"
#include "tracer/cuda/activity_decoder.h"
#include "tracer/cuda/cupti_findings.h"
#include "tracer/cuda/cupti_session.h"
#include "tracer/cuda/driver.h"
#include "tracer/cuda/subscription.h"
#include "tracer/cuda/xla.h"
#include "tracer/nccl/communicator.h"
#include "tracer/training/loop.h"
#include "tracer/training/step_gate.h"

namespace planetrace::agent {
namespace {

constexpr char kInjectionCure[] =
    "CUDA_INJECTION64_PATH does not name libplanetrace.so: start the job with `planetrace run`, "
    "and not under another CUDA tool";

constexpr uint32_t kTeardownOption = 1;
constexpr int64_t kLongestWarmUpMs = 2000;
constexpr int64_t kGiveUpPatienceMs = 3000;
// A stopping capture may have to wait for another's flush before its own, and has 4 s for both.
constexpr int64_t kFlushPatienceMs = 1800;
constexpr useconds_t kFlushPauseUs = 10'000;

// Three threads may want CUPTI: the tracer's, the job's in cuInit, and the one that GiveUpCupti
// starts. Only the thread that has set kInUse calls it, to attach, flush or detach.
//
//   kNone --prepare--> kAwaitingCuda --CUDA has started--> kInUse <--> kAttached
//     ^                      |                               |
//     +--------stop----------+---detached, or refused--------+
enum class Attachment : uint32_t { kNone, kAwaitingCuda, kInUse, kAttached };

Watched<Attachment> attachment;
std::atomic<bool> cuda_has_started;
// A child cannot use its parent's CUDA, and a flush of its parent's CUPTI would hang.
std::atomic<bool> cuda_is_the_parents;
std::atomic<bool> is_exiting;
bool wants_teardown;
bool warm_up_timed_out;
bool has_forced_out_work;
bool injection_names_this_library;
bool has_exit_handler;

__attribute__((constructor(kSettingsFirst))) void ReadInjectionSetting() {
  const char* path = getenv("CUDA_INJECTION64_PATH");
  injection_names_this_library = path != nullptr && strstr(path, "libplanetrace") != nullptr;
}

// Whether the job has CUDA, but its driver will never call the agent.
bool CudaIsOutOfReach() {
  Path driver;
  return !cuda_has_started && !cuda_is_the_parents && !injection_names_this_library &&
         FindLoadedLibrary(kDriverLibrary, driver) > 0;
}

void AttachIfAwaited(bool is_inside_cuinit) {
  if (!cuda_has_started || !attachment.Replace(Attachment::kAwaitingCuda, Attachment::kInUse)) {
    return;
  }
  if (const Writer writer; writer) {
    writer.region().header().expects_gpu_work = 1;
  }
  // The last buffers must be drained before CUDA and CUPTI shut down. Exit handlers run newest
  // first, so one is added now, in case attaching hangs, and one after CUPTI has added its own.
  if (!has_exit_handler) atexit(BeforeExit);
  const bool attached = AttachCupti(is_inside_cuinit);
  if (attached && !has_exit_handler) has_exit_handler = atexit(BeforeExit) == 0;
  attachment.Set(attached ? Attachment::kAttached : Attachment::kNone);
}

bool CudaIsWanted(const abi::Message& request) {
  return request.Number(abi::field::kGpu) != 0 && !cuda_is_the_parents && !is_exiting;
}

uint32_t CudaOptions(const abi::Message& request) {
  return request.Number(abi::field::kCuptiTeardown) != 0 ? kTeardownOption : 0;
}

// The capture that asked for a teardown may have gone by the end of the run, so this is kept.
void ConfigureCuda(uint32_t options) { wants_teardown |= (options & kTeardownOption) != 0; }

// False if no more buffers are to be expected: CUPTI is not attached, or has failed.
bool FlushIfAttached(bool (*flush)() = FlushCupti) {
  // Another thread that has CUPTI is attaching it, or is draining it to detach.
  if (!attachment.Replace(Attachment::kAttached, Attachment::kInUse)) {
    return attachment.Get() >= Attachment::kInUse;
  }
  const bool has_flushed = flush();
  attachment.Set(Attachment::kAttached);
  return has_flushed;
}

// A `reason` says why CUPTI is being given up while captures still want it.
void DetachIfAttached(bool teardown, const char* reason) {
  const auto is_free = [](Attachment now) { return now != Attachment::kInUse; };
  while (!attachment.Replace(Attachment::kAttached, Attachment::kInUse)) {
    if (attachment.Get() < Attachment::kInUse) return;
    attachment.WaitUntil(is_free, kNeverMs);
  }
  if (reason != nullptr) {
    ReportLastingLoss(Source::kCupti, "GPU events end early, because %s", reason);
  }
  DetachCupti(teardown);
  attachment.Set(Attachment::kNone);
}

int64_t CpuTimeOfOtherThreadsNs() {
  return abi::ReadClockNs(CLOCK_PROCESS_CPUTIME_ID) - abi::ReadClockNs(CLOCK_THREAD_CPUTIME_ID);
}

// CUPTI cannot see work that was launched before it attached, and a window that opened now would
// show the GPU as idle while that work runs. A stream runs in order, so the first traced kernel to
// finish shows that the queue has drained. Asking CUDA instead could spoil a graph being built.
//
// An idle job is not waited for. A job that waits for its GPU does not look idle, since CUDA spins
// while it waits. XLA sleeps instead, so a job with XLA is always waited for.
//
// Returns false if `deadline_ms` came first.
bool AwaitEarlierWork(int64_t deadline_ms) {
  constexpr int kQuietPauses = 5;
  constexpr int64_t kBusyNsPerPause = 1'000'000;
  const bool may_sleep = XlaIsLoaded();
  for (int quiet = 0; quiet < kQuietPauses && attachment.Get() == Attachment::kAttached;) {
    if (SawFinishedKernel() || is_exiting) return true;
    if (NowMs() >= deadline_ms) return false;
    const int64_t cpu_time_ns = CpuTimeOfOtherThreadsNs();
    usleep(kFlushPauseUs);
    const bool used_cpu = CpuTimeOfOtherThreadsNs() - cpu_time_ns > kBusyNsPerPause;
    FlushIfAttached();
    quiet = may_sleep || used_cpu || BuffersOnLoan() > 0 ? 0 : quiet + 1;
  }
  return true;
}

// This holds for each capture that joins before the first kernel has finished.
void RemarkOnEarlierWork() {
  if (SawFinishedKernel()) warm_up_timed_out = has_forced_out_work = false;
  if (has_forced_out_work && Recording(Source::kCupti)) {
    Remark(Source::kCupti,
           "an earlier capture stopped during GPU work, and CUPTI reports no end for that work, so "
           "it may have run on into this window unseen");
  }
  if (!warm_up_timed_out) return;
  Remark(Source::kCupti,
         "no kernel was seen to finish before the window, so the GPU may still have been running "
         "work that was launched before the capture, which CUPTI cannot see");
}

bool AttachIsCalledOff() { return is_exiting || StopIsOrdered(Source::kCupti); }

// To attach, CUPTI waits for all the work on the GPU, and holds up the job's CUDA calls meanwhile.
// That never ends if a running kernel needs one that has yet to be launched. With two communicators
// it can: two pipeline stages each post a receive, and then send. So such a job is attached to
// between two steps, when each rank has launched all that its peers' earlier work waits for.
//
// Returns false if no step began by `deadline_ms`, or before the capture was given up.
bool AttachToRunningJob(int64_t deadline_ms) {
  constexpr int64_t kNotableStallMs = 1000;
  const bool could_deadlock = communicators_with_peers > 1 && ShowsTraining();
  if (could_deadlock && !CloseStepGate(deadline_ms, AttachIsCalledOff)) return false;
  const int64_t began_ms = NowMs();
  {
    const AgentStall stall;
    AttachIfAwaited(/*is_inside_cuinit=*/false);
  }
  OpenStepGate();
  if (const int64_t took_ms = NowMs() - began_ms; took_ms >= kNotableStallMs) {
    Remark(Source::kCupti,
           "attaching CUPTI took %.1f s: it waits for the work that the GPU has been given, and "
           "the job's CUDA calls wait for it",
           static_cast<double>(took_ms) / 1000);
  }
  return true;
}

void PrepareCuda(int64_t timeout_ms) {
  constexpr int64_t kPgleAnswerMs = 200;
  const int64_t began_ms = NowMs();
  has_forced_out_work = warm_up_timed_out = false;
  attachment.Set(Attachment::kAwaitingCuda);
  // From here on a job that starts CUDA attaches CUPTI itself.
  if (!cuda_has_started) return;
  CheckForPgle(NowMs() + kPgleAnswerMs);
  if (!AttachToRunningJob(began_ms + timeout_ms * 3 / 4)) {
    attachment.Replace(Attachment::kAwaitingCuda, Attachment::kNone);
    ReportLastingLoss(
        Source::kCupti,
        "no GPU events, because no step began in time, and attaching CUPTI inside a "
        "step can deadlock a job with several NCCL communicators: unless it hangs, give "
        "`capture` a --prepare-timeout of two steps");
    return;
  }
  const int64_t warm_up_ms = std::min(kLongestWarmUpMs, timeout_ms / 2);
  warm_up_timed_out =
      !AwaitEarlierWork(std::min(NowMs() + warm_up_ms, began_ms + timeout_ms * 9 / 10));
  RemarkOnEarlierWork();
}

// Returns what FlushIfAttached does.
bool PollCupti() {
  if (attachment.Get() == Attachment::kAttached && !SubscriptionIsShared()) CheckForPgle(0);
  RemarkOnEarlierWork();
  return FlushIfAttached();
}

// A capture that is only prepared has no window to spoil yet. If CUPTI is shared, the job's own
// profiler may be tracing, and while the agent traces too it cannot tell.
bool MayForceBuffersOut() { return !Recording(Source::kCupti) && !SubscriptionIsShared(); }

// A forced flush hands out the records of running work without their ends, for good, and so would
// damage the captures that go on. While there are any, this waits until the buffers that are out
// now have come back by themselves. They hold all the work that was launched in the stopping
// windows. Returns false if some are still out and nothing else will fetch them in time.
bool CollectLastBuffers() {
  // CUPTI may borrow buffers during a flush, so the caller has made one before this count.
  const uint64_t newest_loan = NewestLoan();
  const int64_t began_ms = NowMs();
  // `stop` forces the buffers out for everyone.
  while (BuffersOnLoan(newest_loan) > 0 && !is_exiting && !StopIsOrdered(Source::kCupti)) {
    const int64_t waited_ms = NowMs() - began_ms;
    if (waited_ms >= kGraceBeforeForcingMs && MayForceBuffersOut()) {
      const bool came_back = FlushIfAttached(ForceBuffersOut);
      ForgetFinishedKernels();
      has_forced_out_work = true;
      return came_back;
    }
    if (waited_ms >= kFlushPatienceMs) return false;
    usleep(kFlushPauseUs);
    if (!PollCupti()) break;
  }
  return true;
}

void FlushCuda(const Audience& stopping) {
  if (attachment.Get() == Attachment::kAwaitingCuda && CudaIsOutOfReach()) {
    ReportLoss(stopping, "no GPU events, because %s", kInjectionCure);
  }
  if (!PollCupti()) return;
  if (!CollectLastBuffers()) {
    ReportLoss(stopping,
               "the last GPU events are missing, because CUPTI keeps them with work that is still "
               "running, and forcing them out would spoil another capture or profile: capture "
               "again when that one has ended");
  }
  if (StopIsOrdered(Source::kCupti)) return;
  Audience wanted_teardown = stopping;
  wanted_teardown.with_options = kTeardownOption;
  Remark(wanted_teardown, "CUPTI is torn down only once the other captures have ended too");
}

void StopCuda() {
  if (attachment.Replace(Attachment::kAwaitingCuda, Attachment::kNone) && CudaIsOutOfReach()) {
    ReportLoss(Source::kCupti, "no GPU events, because %s", kInjectionCure);
  }
  DetachIfAttached(std::exchange(wants_teardown, false) && !is_exiting, nullptr);
}

bool CudaMustStopBeforeExit() {
  is_exiting = true;
  return attachment.Get() >= Attachment::kInUse;
}

void InspectCuda(Findings& findings) {
  Path path;
  if (FindLoadedLibrary("libToolsInjection", path) > 0) {
    findings.Add(abi::field::kProblem,
                 "CUPTI: Nsight is attached and holds it: run without Nsight");
  }
  if (CudaIsOutOfReach()) return findings.Add(abi::field::kProblem, "CUDA: %s", kInjectionCure);
  if (!cuda_has_started) {
    return findings.Add(abi::field::kInfo, "CUDA: not in use so far, so there are no GPU events");
  }
  const int version = DriverVersion();
  findings.Add(abi::field::kInfo, "driver: supports CUDA %d.%d", version / 1000,
               version % 1000 / 10);
  InspectCupti(findings);
}

void ResetCudaAfterFork() {
  if (cuda_has_started.exchange(false)) cuda_is_the_parents = true;
  attachment.Set(Attachment::kNone);
  wants_teardown = false;
  ResetBuffersAfterFork();
  ResetXlaAfterFork();
}

void OnCudaStart() {
  const KeepErrno keep_errno;
  StartAgent();
  ReadIdentityFromEnvironment();
  ReadXlaSettings();
  cuda_has_started = !cuda_is_the_parents;
  AttachIfAwaited(/*is_inside_cuinit=*/true);
}

}  // namespace

bool CuptiIsAttached() { return attachment.Get() >= Attachment::kInUse; }

// It detaches on a new thread, so that the job goes on even if CUPTI hangs.
void GiveUpCupti(const char* reason) {
  if (attachment.Get() < Attachment::kInUse) return;
  const KeepErrno keep_errno;
  const auto detach = [](void* why) {
    DetachIfAttached(/*teardown=*/false, static_cast<const char*>(why));
  };
  if (!StartThread(detach, const_cast<char*>(reason))) {
    return DetachIfAttached(/*teardown=*/false, reason);
  }
  attachment.WaitUntil([](Attachment now) { return now < Attachment::kInUse; },
                       NowMs() + kGiveUpPatienceMs);
}

constinit const Tracer kCudaTracer = {.name = "CUPTI",
                                      .source = Source::kCupti,
                                      .wanted = CudaIsWanted,
                                      .options = CudaOptions,
                                      .configure = ConfigureCuda,
                                      .prepare = PrepareCuda,
                                      .flush = FlushCuda,
                                      .tick = [] { PollCupti(); },
                                      .stop = StopCuda,
                                      .must_stop_before_exit = CudaMustStopBeforeExit,
                                      .inspect = InspectCuda,
                                      .after_fork = ResetCudaAfterFork};

}  // namespace planetrace::agent

// The driver calls this from cuInit.
extern "C" __attribute__((visibility("default"))) int InitializeInjection() {
  planetrace::agent::OnCudaStart();
  return 1;
}
