#include "tracer/cuda/cuda_tracer.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "tracer/agent/events.h"
#include "tracer/agent/identity.h"
#include "tracer/agent/lifecycle.h"
#include "tracer/agent/system.h"
#include "tracer/agent/threads.h"
#include "tracer/cuda/activity_buffers.h"
#include "tracer/cuda/activity_decoder.h"
#include "tracer/cuda/cupti_library.h"
#include "tracer/cuda/cupti_session.h"
#include "tracer/cuda/driver.h"
#include "tracer/cuda/subscription.h"
#include "tracer/cuda/xla.h"

namespace planetrace::agent {
namespace {

constexpr char kInjectionCure[] =
    "CUDA_INJECTION64_PATH does not name libplanetrace.so: start the job with `planetrace run`, "
    "and not under another CUDA tool";

constexpr uint32_t kTeardownOption = 1;
constexpr int64_t kLongestWarmUpMs = 2000;
constexpr int64_t kGiveUpPatienceMs = 3000;

// The tracer's thread and the job's thread in cuInit race to leave kAwaitingCuda. Only the thread
// that has set kInUse calls CUPTI, to attach, flush or detach.
enum class Attachment : uint32_t { kNone, kAwaitingCuda, kInUse, kAttached };

Watched<Attachment> attachment;
std::atomic<bool> cuda_has_started;
// A child cannot use its parent's CUDA, and a flush of its parent's CUPTI would hang.
std::atomic<bool> cuda_is_the_parents;
std::atomic<bool> is_exiting;
bool wants_teardown;
int64_t warm_up_deadline_ms;
bool injection_names_this_library;
bool has_exit_handler;

__attribute__((constructor(kSettingsFirst))) void ReadInjectionSetting() {
  const char* path = getenv("CUDA_INJECTION64_PATH");
  injection_names_this_library = path != nullptr && strstr(path, "libplanetrace") != nullptr;
}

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
  // Handlers run last first: this one before CUDA's, and the next before CUPTI's too.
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

void FlushIfAttached() {
  if (!attachment.Replace(Attachment::kAttached, Attachment::kInUse)) return;
  FlushCupti();
  attachment.Set(Attachment::kAttached);
}

// With a `reason`, it is before the capture's end.
void DetachIfAttached(bool teardown, const char* reason) {
  const auto is_free = [](Attachment now) { return now != Attachment::kInUse; };
  while (!attachment.Replace(Attachment::kAttached, Attachment::kInUse)) {
    if (attachment.Get() < Attachment::kInUse) return;
    attachment.WaitUntil(is_free, kNeverMs);
  }
  if (reason != nullptr)
    ReportLastingLoss(Source::kCupti, "GPU events end early, because %s", reason);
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
// A job that does nothing is not waited for. One that waits for the GPU does something: CUDA spins
// while it waits. XLA sleeps instead, so its silence tells nothing.
void AwaitEarlierWork() {
  constexpr useconds_t kPauseUs = 10'000;
  constexpr int kQuietPauses = 5;
  constexpr int64_t kBusyNsPerPause = 1'000'000;
  const bool may_sleep = XlaIsLoaded();
  for (int quiet = 0; quiet < kQuietPauses && attachment.Get() == Attachment::kAttached;) {
    if (SawFinishedKernel() || is_exiting) return;
    if (NowMs() >= warm_up_deadline_ms) {
      return Remark(
          Source::kCupti,
          "no kernel was seen to finish before the window, so the GPU may still have been "
          "running work that was launched before the capture, which CUPTI cannot see");
    }
    const int64_t cpu_time_ns = CpuTimeOfOtherThreadsNs();
    usleep(kPauseUs);
    const bool used_cpu = CpuTimeOfOtherThreadsNs() - cpu_time_ns > kBusyNsPerPause;
    FlushIfAttached();
    quiet = may_sleep || used_cpu || BuffersOnLoan() > 0 ? 0 : quiet + 1;
  }
}

void PrepareCuda(int64_t timeout_ms) {
  constexpr int64_t kPgleAnswerMs = 200;
  warm_up_deadline_ms = NowMs() + std::min(kLongestWarmUpMs, timeout_ms / 2);
  const bool attaches_late = cuda_has_started;
  if (attaches_late) CheckForPgle(NowMs() + kPgleAnswerMs);
  attachment.Set(Attachment::kAwaitingCuda);
  AttachIfAwaited(/*is_inside_cuinit=*/false);
  if (attaches_late) AwaitEarlierWork();
}

void TickCuda() {
  if (attachment.Get() == Attachment::kAttached && !SubscriptionIsShared()) CheckForPgle(0);
  FlushIfAttached();
}

void FlushCuda(const Audience& stopping) {
  if (attachment.Get() == Attachment::kAwaitingCuda && CudaIsOutOfReach()) {
    ReportLoss(stopping, "no GPU events, because %s", kInjectionCure);
  }
  FlushIfAttached();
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

void InspectCupti(Findings& findings) {
  Path path;
  if (!LocateCupti(path)) {
    return findings.Add(abi::field::kProblem, "CUPTI: none is beside the job's CUDA: %s",
                        kNoCuptiCure);
  }
  Path real;
  if (realpath(path.text, real.text) == nullptr) {
    return findings.Add(abi::field::kProblem, "CUPTI: %s does not exist: %s", path.text,
                        kNoCuptiCure);
  }
  const int copies = FindLoadedLibrary(kCuptiLibrary, path);
  if (cupti.version == 0) {
    findings.Add(abi::field::kInfo, "CUPTI: %s, %s", real.text,
                 copies > 0 ? "loaded by the job" : "to be loaded at the first capture");
  } else {
    findings.Add(abi::field::kInfo, "CUPTI: %s, API version %u", real.text, cupti.version);
  }
  if (cupti.version != 0 ? cupti.version < kCupti13_0_1 : strstr(path.text, ".so.12") != nullptr) {
    findings.Add(abi::field::kInfo,
                 "CUPTI: NVIDIA fixed rare hangs at the end of tracing in CUDA 13.0 Update 1");
  }
  if (copies > 1) {
    findings.Add(abi::field::kProblem,
                 "CUPTI: %d copies are loaded, and only one can trace: start the job with "
                 "PLANETRACE_CUPTI naming the one that its framework uses, or with only one "
                 "installed",
                 copies);
  }
  if (JobUsesPgle()) {
    findings.Add(abi::field::kInfo, "CUPTI: unless it can be shared, %s", kPgleComesFirst);
  }
  if (CuptiWasHeldByAnother() || SawForeignBuffer()) {
    findings.Add(abi::field::kProblem,
                 "CUPTI: another profiler had it at the last capture: end that profiler. "
                 "torch.profiler keeps CUPTI unless the job runs with TEARDOWN_CUPTI=1");
  }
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

// On a thread of its own, so that the job goes on even if CUPTI hangs.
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
                                      .tick = TickCuda,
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
