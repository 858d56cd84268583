// Finds and loads the job's CUPTI. It is never linked, and never unloaded.
#pragma once

#include <cupti.h>

#include <cstddef>

#include "tracer/agent/libraries.h"

namespace planetrace::agent {

inline constexpr char kCuptiLibrary[] = "libcupti.so";
inline constexpr char kNoCuptiCure[] =
    "install the CUPTI of the job's CUDA version (pip: nvidia-cuda-cupti, or "
    "nvidia-cuda-cupti-cu12), or start the job with PLANETRACE_CUPTI=/path/to/libcupti.so";

// What cuptiGetVersion gives.
inline constexpr uint32_t kCupti12_1 = 18;
inline constexpr uint32_t kCupti12_6 = 24;
inline constexpr uint32_t kCupti12_9 = 27;
inline constexpr uint32_t kCupti13_0_1 = 130001;
inline constexpr uint32_t kCupti13_1_1 = 130101;
inline constexpr uint32_t kCupti13_2 = 130200;
inline constexpr uint32_t kCupti13_3 = 130300;

// NOLINTBEGIN(bugprone-macro-parentheses)
#define PLANETRACE_REQUIRED_CUPTI_FUNCTIONS(X) \
  X(cuptiActivityDisable)                      \
  X(cuptiActivityEnable)                       \
  X(cuptiActivityEnableAndDump)                \
  X(cuptiActivityFlushAll)                     \
  X(cuptiActivityGetNextRecord)                \
  X(cuptiActivityGetNumDroppedRecords)         \
  X(cuptiActivityRegisterCallbacks)            \
  X(cuptiEnableCallback)                       \
  X(cuptiEnableDomain)                         \
  X(cuptiFinalize)                             \
  X(cuptiGetCallbackName)                      \
  X(cuptiGetResultString)                      \
  X(cuptiGetThreadIdType)                      \
  X(cuptiGetTimestamp)                         \
  X(cuptiGetVersion)                           \
  X(cuptiSetThreadIdType)                      \
  X(cuptiSubscribe)                            \
  X(cuptiUnsubscribe)
#define PLANETRACE_OPTIONAL_CUPTI_FUNCTIONS(X) \
  X(cuptiActivityEnableAllSyncRecords)         \
  X(cuptiActivityEnableDriverApi)              \
  X(cuptiActivityEnableRuntimeApi)

// CUPTI 13.3's activity API, which acts for one subscriber. The agent builds with older headers
// too, so the types are spelled out. Each function takes the subscriber, then these parameters.
#define PLANETRACE_SCOPED_CUPTI_FUNCTIONS(X)                                         \
  X(cuptiActivityDisable_v2, CUpti_ActivityKind, void*)                              \
  X(cuptiActivityEnable_v2, CUpti_ActivityKind, void*)                               \
  X(cuptiActivityEnableAndDump_v2, CUpti_ActivityKind, void*)                        \
  X(cuptiActivityEnableDriverApi_v2, CUpti_CallbackId, uint8_t)                      \
  X(cuptiActivityEnableRuntimeApi_v2, CUpti_CallbackId, uint8_t)                     \
  X(cuptiActivityGetNextRecord_v2, uint8_t*, size_t, CUpti_Activity**)               \
  X(cuptiActivityGetNumDroppedRecords_v2, CUcontext, uint32_t, size_t*)              \
  X(cuptiActivityRegisterCallbacks_v2, void (*)(uint8_t**, size_t*, size_t*, void*), \
    void (*)(uint8_t*, size_t, size_t, void*))                                       \
  X(cuptiActivitySetAttribute_v2, int, size_t*, void*)                               \
  X(cuptiGetTimestamp_v2, uint64_t*)

// CUpti_SubscriberParams as of 13.2. CUPTI refuses a `size` that is larger than its own.
struct SubscriberParams {
  size_t size;
  const char* name;
  char* holder;
  size_t holder_size;
  uint8_t allows_others;  // 13.0 and 13.1 end before this.
  uint8_t padding[7];
};
static_assert(offsetof(SubscriberParams, allows_others) == 32 && sizeof(SubscriberParams) == 40);

struct Cupti {
#define PLANETRACE_DECLARE(name) decltype(::name)* name;
  PLANETRACE_REQUIRED_CUPTI_FUNCTIONS(PLANETRACE_DECLARE)
  PLANETRACE_OPTIONAL_CUPTI_FUNCTIONS(PLANETRACE_DECLARE)
#undef PLANETRACE_DECLARE
#define PLANETRACE_DECLARE(name, ...) CUptiResult (*name)(CUpti_SubscriberHandle, __VA_ARGS__);
  PLANETRACE_SCOPED_CUPTI_FUNCTIONS(PLANETRACE_DECLARE)
  PLANETRACE_DECLARE(cuptiActivityGetEnabledKinds, CUpti_ActivityKind*, uint32_t*, uint32_t*)
#undef PLANETRACE_DECLARE
  CUptiResult (*cuptiSubscribe_v2)(CUpti_SubscriberHandle*, CUpti_CallbackFunc, void*,
                                   SubscriberParams*);
  uint32_t version;
  bool has_scoped_api;
  bool is_the_jobs;  // The job had loaded it, so no setting could choose another.
};
// NOLINTEND(bugprone-macro-parentheses)
extern Cupti cupti;

// The library that a capture would use. Loads nothing.
bool LocateCupti(Path& path);

// Fills in `cupti`, or reports the loss.
bool LoadCupti();
bool LoadCuptiFrom(const char* path);

// True for success. Otherwise it reports `effect` as a loss, with the call and the cure.
bool CheckCupti(CUptiResult result, const char* call, const char* effect);
// The same for a call made while attaching, whose failure also costs the captures that join later.
bool CheckCuptiSetup(CUptiResult result, const char* call, const char* effect);

}  // namespace planetrace::agent
