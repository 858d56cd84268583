#include "tracer/cuda/cupti_session.h"

#include "tracer/abi/gpu_records.h"
#include "tracer/agent/events.h"
#include "tracer/agent/system.h"
#include "tracer/cuda/activity_buffers.h"
#include "tracer/cuda/activity_decoder.h"
#include "tracer/cuda/cupti_library.h"
#include "tracer/cuda/linked_clients.h"
#include "tracer/cuda/subscription.h"

namespace planetrace::agent {
namespace {

constexpr char kLastEventsMissing[] = "the last GPU events may be missing";
constexpr char kMayStaySlower[] = "CUPTI may still be slowing the job";
constexpr int64_t kLateBufferMs = 1000;
constexpr int64_t kTeardownMs = 1000;
constexpr useconds_t kDrainPauseUs = 5000;

struct ActivityKind {
  CUpti_ActivityKind kind;
  const char* effect_of_failure;
  bool is_dumped;  // CUPTI can also list the things of this kind that exist already.
};

// KERNEL is not among them, since it makes kernels run one at a time. Calls are enabled before the
// work that they launch and disabled after it, so that no kernel lacks its launch.
constexpr ActivityKind kActivityKinds[] = {
    {CUPTI_ACTIVITY_KIND_DEVICE, "the GPUs' names and UUIDs are missing", true},
    {CUPTI_ACTIVITY_KIND_CONTEXT, "waits may show on the wrong GPU", true},
    {CUPTI_ACTIVITY_KIND_RUNTIME, "runtime calls and their kernels' scopes are missing"},
    {CUPTI_ACTIVITY_KIND_DRIVER, "driver calls and their kernels' scopes are missing"},
    {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, "kernels are missing"},
    {CUPTI_ACTIVITY_KIND_MEMCPY, "copies are missing"},
    {CUPTI_ACTIVITY_KIND_MEMCPY2, "copies between GPUs are missing"},
    {CUPTI_ACTIVITY_KIND_MEMSET, "memsets are missing"},
    {CUPTI_ACTIVITY_KIND_MEMORY2, "allocations are missing"},
    {CUPTI_ACTIVITY_KIND_SYNCHRONIZATION, "waits are missing"},
    {CUPTI_ACTIVITY_KIND_OVERHEAD, "CUPTI's own overhead is missing"},
};

// Frameworks make several of these around each launch, and they tell nothing.
constexpr CUpti_CallbackId kNoisyRuntimeCalls[] = {
    CUPTI_RUNTIME_TRACE_CBID_cudaGetDevice_v3020,
    CUPTI_RUNTIME_TRACE_CBID_cudaSetDevice_v3020,
    CUPTI_RUNTIME_TRACE_CBID_cudaGetLastError_v3020,
    CUPTI_RUNTIME_TRACE_CBID_cudaPeekAtLastError_v3020,
    CUPTI_RUNTIME_TRACE_CBID_cudaStreamIsCapturing_v10000,
    CUPTI_RUNTIME_TRACE_CBID_cudaStreamGetCaptureInfo_v2_v11030,
    CUPTI_RUNTIME_TRACE_CBID_cudaStreamGetCaptureInfo_v12030,
    CUPTI_RUNTIME_TRACE_CBID_cudaThreadExchangeStreamCaptureMode_v10010,
    CUPTI_RUNTIME_TRACE_CBID_cudaPointerGetAttributes_v4000,
};
constexpr CUpti_CallbackId kNoisyDriverCalls[] = {
    CUPTI_DRIVER_TRACE_CBID_cuCtxGetCurrent,
    CUPTI_DRIVER_TRACE_CBID_cuCtxSetCurrent,
    CUPTI_DRIVER_TRACE_CBID_cuCtxGetDevice,
    CUPTI_DRIVER_TRACE_CBID_cuDevicePrimaryCtxGetState,
    CUPTI_DRIVER_TRACE_CBID_cuStreamIsCapturing,
    CUPTI_DRIVER_TRACE_CBID_cuKernelGetAttribute,
    CUPTI_DRIVER_TRACE_CBID_cuCtxGetDevice_v2,
    CUPTI_DRIVER_TRACE_CBID_cuPointerGetAttribute,
    CUPTI_DRIVER_TRACE_CBID_cuPointerGetAttributes,
    CUPTI_DRIVER_TRACE_CBID_cuStreamGetCaptureInfo_v2,
    CUPTI_DRIVER_TRACE_CBID_cuStreamGetCaptureInfo_v3,
    CUPTI_DRIVER_TRACE_CBID_cuThreadExchangeStreamCaptureMode,
};

enum class Teardown : uint32_t { kNotWanted, kWanted, kRunning, kDone };

int cupti_sessions;
bool is_enabled[std::size(kActivityKinds)];
bool is_dump_owed;                      // See DumpDevicesIfOwed.
std::atomic<bool> has_detached_itself;  // CUPTI does that after a fatal error.
Watched<Teardown> teardown_state;

void CUPTIAPI OnCuptiCallback(void* /*user_data*/, CUpti_CallbackDomain domain, CUpti_CallbackId id,
                              const void* data) {
  if (domain == CUPTI_CB_DOMAIN_STATE) {
    if (id != CUPTI_CBID_STATE_FATAL_ERROR) return;
    has_detached_itself = true;
    const auto& error = static_cast<const CUpti_StateData*>(data)->notification;
    ReportLastingLoss(
        Source::kCupti,
        "GPU events end early, because CUPTI hit a fatal error (%d: %s): capture again",
        error.result, error.message != nullptr ? error.message : "no message");
    return;
  }
  // CUPTI may be finalized only as a CUDA call returns, and TearDown has asked for these callbacks.
  // The first thread to get here does it, and no other is held up.
  if (static_cast<const CUpti_CallbackData*>(data)->callbackSite == CUPTI_API_EXIT &&
      teardown_state.Replace(Teardown::kWanted, Teardown::kRunning)) {
    Unsubscribe();
    CheckCupti(cupti.cuptiFinalize(), "cuptiFinalize", kMayStaySlower);
    teardown_state.Set(Teardown::kDone);
  }
}

// Inside cuInit there is nothing to dump yet, and CUPTI describes each thing as it appears.
void EnableActivities(bool is_inside_cuinit) {
  for (size_t i = 0; i < std::size(kActivityKinds); ++i) {
    const auto [kind, effect, is_dumped] = kActivityKinds[i];
    is_enabled[i] =
        is_dumped && !is_inside_cuinit
            ? CheckCuptiSetup(EnableAndDumpKind(kind), "cuptiActivityEnableAndDump", effect)
            : CheckCuptiSetup(EnableKind(kind), "cuptiActivityEnable", effect);
  }
  LeaveOutCalls(kNoisyRuntimeCalls, kNoisyDriverCalls);
  LeaveOutPolls();
  is_dump_owed = is_inside_cuinit;
}

// CUDA may have found its GPUs before it called the agent from cuInit. They can be listed only once
// cuInit has returned, so this is tried at each flush until it works.
void DumpDevicesIfOwed() {
  is_dump_owed = is_dump_owed && EnableAndDumpKind(CUPTI_ACTIVITY_KIND_DEVICE) != CUPTI_SUCCESS;
}

bool Flush(uint32_t flags, const char* effect) {
  return CheckCupti(cupti.cuptiActivityFlushAll(flags), "cuptiActivityFlushAll", effect);
}

// CUPTI may return buffers on a thread of its own, after the flush has returned.
bool AwaitBuffers(uint64_t newest_loan) {
  const int64_t deadline_ms = NowMs() + kLateBufferMs;
  while (BuffersOnLoan(newest_loan) > 0) {
    if (NowMs() >= deadline_ms) return false;
    usleep(kDrainPauseUs);
  }
  return true;
}

// Gets every buffer back. A forced flush hands out the records of running work without their ends,
// so that work is first given a moment to finish.
void DrainBuffers() {
  WriteClockPair();
  const int64_t grace_end_ms = NowMs() + kGraceBeforeForcingMs;
  while (!has_detached_itself && Flush(0, kLastEventsMissing) && BuffersOnLoan() > 0 &&
         NowMs() < grace_end_ms) {
    usleep(kDrainPauseUs);
  }
  if (has_detached_itself) return;
  // A flush acts on the buffers of all subscribers, and a forced one would spoil the others'.
  const bool may_force = !SubscriptionIsShared() || !AnyClientTraces();
  ExpectUntimedWork(true);
  Flush(may_force ? CUPTI_ACTIVITY_FLAG_FLUSH_FORCED : 0, kLastEventsMissing);
  if (!AwaitBuffers(NewestLoan())) {
    ReportLoss(Source::kCupti,
               "GPU events are missing, because CUPTI did not return its buffers: %s",
               may_force ? "another profiler in the job may have taken them over, so end it and "
                           "capture again"
                         : "they wait for work in flight, and forcing them out would spoil the "
                           "job's own profile, so capture when that has ended");
  }
  CollectCuptiDrops();
}

// Has the job's next CUDA call unsubscribe and finalize CUPTI. Returns whether it did.
bool TearDown() {
  // Before 12.6 it breaks graphs. From 13.2 it can leave CUPTI deaf for the rest of the process.
  if (cupti.version < kCupti12_6 || cupti.version >= kCupti13_2 || SawForeignBuffer() ||
      SawLinkedClient() || BuffersOnLoan() > 0) {
    Remark(Source::kCupti,
           "CUPTI was not torn down: that is safe only from 12.6 to 13.1, with no other client");
    return false;
  }
  teardown_state.Set(Teardown::kWanted);
  for (const auto domain : {CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_CB_DOMAIN_DRIVER_API}) {
    if (teardown_state.Get() != Teardown::kWanted) break;
    cupti.cuptiEnableDomain(1, Subscriber(), domain);
  }
  const auto is_done = [](Teardown state) { return state == Teardown::kDone; };
  teardown_state.WaitUntil(is_done, NowMs() + kTeardownMs);
  if (!teardown_state.Replace(Teardown::kWanted, Teardown::kNotWanted)) {
    return teardown_state.WaitUntil(is_done, kNeverMs);
  }
  Remark(Source::kCupti, "CUPTI was not torn down, because the job made no CUDA call for a second");
  return false;
}

void RemarkOnGraphIds() {
  if (cupti_sessions > 1 && cupti.version < kCupti13_1_1 && SawGraphNode()) {
    LastingRemark(
        Source::kCupti,
        "before 13.1 Update 1, CUPTI gives graph launches wrong ids after its first session, so "
        "their kernels may lack scopes: upgrade it (pip: nvidia-cuda-cupti)");
  }
}

}  // namespace

bool AttachCupti(bool is_inside_cuinit) {
  BeginDecoding();
  has_detached_itself = false;
  if (!LoadCupti() || !Subscribe(OnCuptiCallback)) return false;
  // This fails on 12.1, which does not announce fatal errors.
  cupti.cuptiEnableCallback(1, Subscriber(), CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_FATAL_ERROR);
  BeginLendingBuffers();
  if (!TakeActivitySettings()) {
    EndLendingBuffers();
    Unsubscribe();
    return false;
  }
  ++cupti_sessions;
  WriteClockPair(is_inside_cuinit ? abi::kTracedFromCudaStart : 0);
  EnableActivities(is_inside_cuinit);
  return true;
}

bool FlushCupti() {
  if (has_detached_itself) return false;
  DumpDevicesIfOwed();
  WriteClockPair();
  const bool has_flushed = Flush(0, "GPU events may be missing");
  CollectCuptiDrops();
  RemarkOnGraphIds();
  return has_flushed;
}

bool ForceBuffersOut() {
  if (has_detached_itself) return false;
  const uint64_t newest_loan = NewestLoan();
  ExpectUntimedWork(true);
  const bool came_back =
      Flush(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED, kLastEventsMissing) && AwaitBuffers(newest_loan);
  ExpectUntimedWork(false);
  CollectCuptiDrops();
  return came_back;
}

void DetachCupti(bool teardown) {
  if (!has_detached_itself) DumpDevicesIfOwed();
  for (size_t i = std::size(kActivityKinds); i-- > 0 && !has_detached_itself;) {
    if (!is_enabled[i]) continue;
    CheckCupti(DisableKind(kActivityKinds[i].kind), "cuptiActivityDisable", kMayStaySlower);
  }
  if (!has_detached_itself) DrainBuffers();
  // After a fatal error any call would attach CUPTI again.
  if (!has_detached_itself) {
    RestoreActivitySettings();
    if (!teardown || !TearDown()) {
      Unsubscribe();
      Remark(Source::kCupti,
             "CUPTI stays loaded, and adds a few microseconds to each launch until the job ends; "
             "see --cupti-teardown");
    }
  }
  EndLendingBuffers();
  RemarkOnGraphIds();
}

}  // namespace planetrace::agent
