#include "tracer/cuda/linked_clients.h"

#include <algorithm>
#include <atomic>

#include "tracer/agent/libraries.h"
#include "tracer/agent/system.h"
#include "tracer/cuda/cuda_tracer.h"
#include "tracer/cuda/cupti_library.h"

namespace planetrace::agent {
namespace {

constexpr CUpti_ActivityKind kTracingKinds[] = {
    CUPTI_ACTIVITY_KIND_KERNEL, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY,
    CUPTI_ACTIVITY_KIND_MEMSET, CUPTI_ACTIVITY_KIND_RUNTIME,           CUPTI_ACTIVITY_KIND_DRIVER};

std::atomic<bool> saw_linked_client;
std::atomic<uint64_t> kinds_of_clients;  // A bit for each of kTracingKinds that is enabled.
std::atomic<CUpti_BuffersCallbackRequestFunc> clients_request;
std::atomic<CUpti_BuffersCallbackCompleteFunc> clients_complete;

uint64_t BitOfKind(CUpti_ActivityKind kind) {
  return IsTracingKind(kind) ? uint64_t{1} << kind : 0;
}

// Calls what the loader would have bound the call to without the agent. Each of CUPTI's symbols has
// the library's name as its version, so a job with two CUPTIs reaches the one that it was linked
// to.
template <typename... Arguments>
CUptiResult PassOn(const char* name, const char* library_name, Arguments... arguments) {
  void* function = nullptr;
  {
    const KeepErrno keep_errno;
    function = dlvsym(RTLD_NEXT, name, library_name);
    void* library = function == nullptr ? dlopen(library_name, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
    if (library != nullptr) function = dlsym(library, name);
  }
  auto* real = reinterpret_cast<CUptiResult (*)(Arguments...)>(function);
  return real != nullptr ? real(arguments...) : CUPTI_ERROR_NOT_INITIALIZED;
}

void MakeWayForClient() {
  saw_linked_client = true;
  GiveUpCupti(
      "the job started a profiler of its own, such as torch.profiler, which comes first: capture "
      "when it has stopped");
}

CUptiResult SubscribeClient(const char* name, const char* library,
                            CUpti_SubscriberHandle* subscriber, CUpti_CallbackFunc callback,
                            void* userdata) {
  MakeWayForClient();
  return PassOn(name, library, subscriber, callback, userdata);
}

CUptiResult RegisterClientCallbacks(const char* name, const char* library,
                                    CUpti_BuffersCallbackRequestFunc request,
                                    CUpti_BuffersCallbackCompleteFunc complete) {
  MakeWayForClient();
  const CUptiResult result = PassOn(name, library, request, complete);
  if (result == CUPTI_SUCCESS) {
    clients_complete = complete;
    clients_request = request;
  }
  return result;
}

// The bit is set first, so that a capture which starts right now either sees it or is ended here.
CUptiResult EnableForClient(const char* name, const char* library, CUpti_ActivityKind kind) {
  const uint64_t bit = BitOfKind(kind) & ~kinds_of_clients.fetch_or(BitOfKind(kind));
  MakeWayForClient();
  const CUptiResult result = PassOn(name, library, kind);
  if (result != CUPTI_SUCCESS) kinds_of_clients &= ~bit;
  return result;
}

CUptiResult DisableForClient(const char* name, const char* library, CUpti_ActivityKind kind) {
  MakeWayForClient();
  const CUptiResult result = PassOn(name, library, kind);
  kinds_of_clients &= ~BitOfKind(kind);
  return result;
}

}  // namespace

bool IsTracingKind(CUpti_ActivityKind kind) { return std::ranges::count(kTracingKinds, kind) != 0; }

bool SawLinkedClient() { return saw_linked_client; }

bool LinkedClientIsTracing() { return kinds_of_clients != 0; }

BufferCallbacks LinkedClientCallbacks() { return {clients_request, clients_complete}; }

// Defines NAME@libcupti.so.12 and NAME@libcupti.so.13 as calls of FUNCTION. With a single @, only a
// library that was linked to that CUPTI binds to them. A job that asks dlsym whether it has CUPTI
// does not find them. exports.map hides the other names that this makes.
#define PLANETRACE_DEFINE_VERSION(name, function, major, parameters, ...) \
  extern "C" __attribute__((visibility("default")))                       \
  CUptiResult versioned_##name##major parameters {                        \
    return function(#name, "libcupti.so." #major, __VA_ARGS__);           \
  }                                                                       \
  __asm__(".symver versioned_" #name #major "," #name "@libcupti.so." #major)
#define PLANETRACE_DEFINE(name, function, ...)                \
  PLANETRACE_DEFINE_VERSION(name, function, 12, __VA_ARGS__); \
  PLANETRACE_DEFINE_VERSION(name, function, 13, __VA_ARGS__)

PLANETRACE_DEFINE(cuptiSubscribe, SubscribeClient,
                  (CUpti_SubscriberHandle * subscriber, CUpti_CallbackFunc callback,
                   void* userdata),
                  subscriber, callback, userdata);
PLANETRACE_DEFINE(cuptiActivityRegisterCallbacks, RegisterClientCallbacks,
                  (CUpti_BuffersCallbackRequestFunc request,
                   CUpti_BuffersCallbackCompleteFunc complete),
                  request, complete);
PLANETRACE_DEFINE(cuptiActivityEnable, EnableForClient, (CUpti_ActivityKind kind), kind);
PLANETRACE_DEFINE(cuptiActivityDisable, DisableForClient, (CUpti_ActivityKind kind), kind);

}  // namespace planetrace::agent
