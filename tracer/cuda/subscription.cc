#include "tracer/cuda/subscription.h"

#include <algorithm>

#include "tracer/agent/events.h"
#include "tracer/cuda/activity_buffers.h"
#include "tracer/cuda/cupti_library.h"
#include "tracer/cuda/linked_clients.h"
#include "tracer/cuda/xla.h"

namespace planetrace::agent {
namespace {

constexpr char kNoGpuEvents[] = "no GPU events";
// CUpti_ActivityAttribute's ENABLE_ALL_SYNC_RECORDS and THREAD_ID_TYPE, from the headers of 13.3.
constexpr int kAllSyncRecordsAttribute = 16;
constexpr int kThreadIdTypeAttribute = 21;

CUpti_SubscriberHandle subscriber;
std::atomic<bool> uses_scoped_api;  // Once it is set, the process can never go back.
std::atomic<bool> is_shared;
std::atomic<bool> was_held_by_another;
bool left_a_kind_enabled;
CUpti_ActivityThreadIdType earlier_thread_id_type;

struct Attempt {
  CUptiResult result;
  const char* call;
  char holder[CUPTI_OLD_SUBSCRIBER_NAME_MIN_LEN + 1];
};

Attempt SubscribeByName(CUpti_CallbackFunc callback, bool allows_others) {
  Attempt attempt{.call = "cuptiSubscribe_v2"};
  SubscriberParams params{.size = cupti.version >= kCupti13_2
                                      ? sizeof params
                                      : offsetof(SubscriberParams, allows_others),
                          .name = "planetrace",
                          .holder = attempt.holder,
                          .holder_size = sizeof attempt.holder - 1,
                          .allows_others = allows_others};
  attempt.result = cupti.cuptiSubscribe_v2(&subscriber, callback, nullptr, &params);
  return attempt;
}

// In 13.0 and 13.1 cuptiSubscribe_v2 only adds names. From 13.2 it belongs to the scoped API.
Attempt SubscribeToGlobalApi(CUpti_CallbackFunc callback) {
  if (cupti.version >= kCupti13_0_1 && cupti.version < kCupti13_2 && cupti.cuptiSubscribe_v2) {
    return SubscribeByName(callback, /*allows_others=*/false);
  }
  return {cupti.cuptiSubscribe(&subscriber, callback, nullptr), "cuptiSubscribe"};
}

Attempt SubscribeToScopedApi(CUpti_CallbackFunc callback, bool allows_others) {
  const Attempt attempt = SubscribeByName(callback, allows_others);
  if (attempt.result == CUPTI_SUCCESS) {
    uses_scoped_api = true;
    is_shared = allows_others;
  }
  return attempt;
}

// Subscribing succeeds in a process that has used the scoped API. Only the next call fails.
bool GlobalApiIsGone() {
  uint64_t time_ns = 0;
  return cupti.has_scoped_api && cupti.cuptiGetTimestamp(&time_ns) == CUPTI_ERROR_NOT_COMPATIBLE;
}

// Tries the ways into CUPTI in this order, and leaves the last one's result in `attempt`:
//   1. the scoped API beside other clients, if the job uses that API or would;
//   2. the global API;
//   3. the scoped API beside others, if the global one is taken or gone;
//   4. the scoped API alone, if the global one is gone.
// It returns false, without going past the first, if that failed and `may_be_alone` is false.
bool TrySubscribing(CUpti_CallbackFunc callback, bool may_be_alone, Attempt& attempt) {
  is_shared = false;
  const bool prefers_scoped = cupti.has_scoped_api && (uses_scoped_api || XlaUsesScopedCupti());
  // A driver before r610 refuses this, and XLA then uses the global API as well.
  if (prefers_scoped) attempt = SubscribeToScopedApi(callback, /*allows_others=*/true);
  if (is_shared) return true;
  if (!may_be_alone) return false;

  bool needs_scoped = uses_scoped_api;
  if (!needs_scoped) {
    attempt = SubscribeToGlobalApi(callback);
    if (attempt.result == CUPTI_SUCCESS) {
      if (!GlobalApiIsGone()) return true;
      Unsubscribe();
      needs_scoped = true;
    }
    needs_scoped = needs_scoped || attempt.result == CUPTI_ERROR_NOT_COMPATIBLE;
    const bool is_taken = attempt.result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    if (!cupti.has_scoped_api || !(needs_scoped || is_taken)) return true;
    attempt = SubscribeToScopedApi(callback, /*allows_others=*/true);
  }
  if (!is_shared && needs_scoped) attempt = SubscribeToScopedApi(callback, /*allows_others=*/false);
  return true;
}

bool RefuseToDisplace() {
  was_held_by_another = true;
  ReportLastingLoss(
      Source::kCupti,
      "no GPU events, because another profiler holds CUPTI: the job's own, such as torch.profiler, "
      "is tracing. Capture when it has stopped");
  return false;
}

template <typename Value>
CUptiResult SetScopedAttribute(int attribute, Value value) {
  size_t size = sizeof value;
  return cupti.cuptiActivitySetAttribute_v2(subscriber, attribute, &size, &value);
}

}  // namespace

// PyTorch's profiler traces without subscribing, so a subscription does not prove CUPTI free.
bool Subscribe(CUpti_CallbackFunc callback) {
  if (LinkedClientIsTracing()) return RefuseToDisplace();
  Attempt attempt{};
  if (!TrySubscribing(callback, /*may_be_alone=*/!JobUsesPgle(), attempt)) {
    ReportLastingLoss(Source::kCupti, "no GPU events, because %s", kPgleComesFirst);
    return false;
  }
  was_held_by_another = attempt.result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  if (was_held_by_another && attempt.holder[0] != '\0') {
    LastingRemark(Source::kCupti, "CUPTI is held by: %s", attempt.holder);
  }
  if (!CheckCuptiSetup(attempt.result, attempt.call, kNoGpuEvents)) return false;
  // A kind that the agent once failed to disable would look like another client's.
  if (is_shared || left_a_kind_enabled || !AnyClientTraces()) return true;
  Unsubscribe();
  return RefuseToDisplace();
}

void Unsubscribe() {
  CheckCupti(cupti.cuptiUnsubscribe(subscriber), "cuptiUnsubscribe",
             "other profilers may find CUPTI taken");
}

CUpti_SubscriberHandle Subscriber() { return subscriber; }

bool SubscriptionIsShared() { return is_shared; }

bool CuptiWasHeldByAnother() { return was_held_by_another; }

bool AnyClientTraces() {
  constexpr uint32_t kRoom = 128;
  CUpti_ActivityKind kinds[kRoom] = {};
  // The header does not say whether this counts bytes or kinds. Taken as either, it fits.
  uint32_t room = kRoom;
  uint32_t count = 0;
  if (cupti.version < kCupti13_2 || cupti.cuptiActivityGetEnabledKinds == nullptr ||
      cupti.cuptiActivityGetEnabledKinds(nullptr, kinds, &room, &count) != CUPTI_SUCCESS) {
    return false;
  }
  return std::any_of(kinds, kinds + std::min(count, kRoom), IsTracingKind);
}

bool TakeActivitySettings() {
  if (uses_scoped_api) {
    const auto lend = [](uint8_t** buffer, size_t* size, size_t* max_records, void* /*info*/) {
      LendActivityBuffer(buffer, size, max_records);
    };
    const auto take_back = [](uint8_t* buffer, size_t size, size_t valid_size, void* /*info*/) {
      TakeActivityBufferBack(nullptr, 0, buffer, size, valid_size);
    };
    return CheckCuptiSetup(
               SetScopedAttribute(kThreadIdTypeAttribute, CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM),
               "cuptiActivitySetAttribute_v2", kNoGpuEvents) &&
           CheckCuptiSetup(cupti.cuptiActivityRegisterCallbacks_v2(subscriber, lend, take_back),
                           "cuptiActivityRegisterCallbacks_v2", kNoGpuEvents);
  }
  if (!CheckCuptiSetup(cupti.cuptiGetThreadIdType(&earlier_thread_id_type), "cuptiGetThreadIdType",
                       kNoGpuEvents) ||
      !CheckCuptiSetup(cupti.cuptiSetThreadIdType(CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM),
                       "cuptiSetThreadIdType", kNoGpuEvents)) {
    return false;
  }
  if (CheckCuptiSetup(
          cupti.cuptiActivityRegisterCallbacks(LendActivityBuffer, TakeActivityBufferBack),
          "cuptiActivityRegisterCallbacks", kNoGpuEvents)) {
    return true;
  }
  cupti.cuptiSetThreadIdType(earlier_thread_id_type);
  return false;
}

// The scoped API's settings belong to the subscriber, so they need no restoring.
void RestoreActivitySettings() {
  if (uses_scoped_api) return;
  if (cupti.cuptiActivityEnableAllSyncRecords) cupti.cuptiActivityEnableAllSyncRecords(1);
  CheckCupti(cupti.cuptiSetThreadIdType(earlier_thread_id_type), "cuptiSetThreadIdType",
             "other profilers may show wrong thread ids");
  // A client may register once and trace many times. It must not be handed a buffer of ours.
  if (const BufferCallbacks theirs = LinkedClientCallbacks();
      theirs.request && BuffersOnLoan() == 0) {
    CheckCupti(cupti.cuptiActivityRegisterCallbacks(theirs.request, theirs.complete),
               "cuptiActivityRegisterCallbacks", "the job's own profiler may get no GPU events");
  }
}

void LeaveOutCalls(std::span<const CUpti_CallbackId> runtime,
                   std::span<const CUpti_CallbackId> driver) {
  if (uses_scoped_api) {
    for (const auto id : runtime) cupti.cuptiActivityEnableRuntimeApi_v2(subscriber, id, 0);
    for (const auto id : driver) cupti.cuptiActivityEnableDriverApi_v2(subscriber, id, 0);
  } else if (cupti.cuptiActivityEnableRuntimeApi && cupti.cuptiActivityEnableDriverApi) {
    for (const auto id : runtime) cupti.cuptiActivityEnableRuntimeApi(id, 0);
    for (const auto id : driver) cupti.cuptiActivityEnableDriverApi(id, 0);
  }
}

void LeaveOutPolls() {
  if (uses_scoped_api) {
    SetScopedAttribute(kAllSyncRecordsAttribute, uint8_t{0});
  } else if (cupti.cuptiActivityEnableAllSyncRecords) {
    cupti.cuptiActivityEnableAllSyncRecords(0);
  }
}

CUptiResult EnableKind(CUpti_ActivityKind kind) {
  return uses_scoped_api ? cupti.cuptiActivityEnable_v2(subscriber, kind, nullptr)
                         : cupti.cuptiActivityEnable(kind);
}

CUptiResult EnableAndDumpKind(CUpti_ActivityKind kind) {
  return uses_scoped_api ? cupti.cuptiActivityEnableAndDump_v2(subscriber, kind, nullptr)
                         : cupti.cuptiActivityEnableAndDump(kind);
}

CUptiResult DisableKind(CUpti_ActivityKind kind) {
  if (uses_scoped_api) return cupti.cuptiActivityDisable_v2(subscriber, kind, nullptr);
  const CUptiResult result = cupti.cuptiActivityDisable(kind);
  if (result != CUPTI_SUCCESS) left_a_kind_enabled = true;
  return result;
}

CUptiResult NextActivityRecord(uint8_t* buffer, size_t size, CUpti_Activity** record) {
  return uses_scoped_api.load(std::memory_order_relaxed)
             ? cupti.cuptiActivityGetNextRecord_v2(subscriber, buffer, size, record)
             : cupti.cuptiActivityGetNextRecord(buffer, size, record);
}

CUptiResult TakeDroppedRecordCount(size_t& count) {
  return uses_scoped_api
             ? cupti.cuptiActivityGetNumDroppedRecords_v2(subscriber, nullptr, 0, &count)
             : cupti.cuptiActivityGetNumDroppedRecords(nullptr, 0, &count);
}

CUptiResult ReadCuptiClock(uint64_t& time_ns) {
  return uses_scoped_api ? cupti.cuptiGetTimestamp_v2(subscriber, &time_ns)
                         : cupti.cuptiGetTimestamp(&time_ns);
}

}  // namespace planetrace::agent
