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

bool IsInsideTheAgent(const void* address) {
  Dl_info own{};
  Dl_info other{};
  return dladdr(&saw_linked_client, &own) != 0 && dladdr(address, &other) != 0 &&
         own.dli_fbase == other.dli_fbase;
}

// What the loader would have bound the call to without the agent: the next definition in the global
// scope, or else one among the caller's dependencies. A tail call hides the caller, and then the
// CUPTI that is loaded is the one.
void* FindRealFunction(const char* name, const void* caller) {
  const KeepErrno keep_errno;
  if (void* next = dlsym(RTLD_NEXT, name)) return next;
  Dl_info from{};
  void* library =
      dladdr(caller, &from) != 0 ? dlopen(from.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  if (library != nullptr) dlclose(library);
  if (function != nullptr && !IsInsideTheAgent(function)) return function;
  library = OpenLoadedLibrary(kCuptiLibrary);
  return library != nullptr ? dlsym(library, name) : nullptr;
}

template <typename... Arguments>
CUptiResult PassOn(const char* name, const void* caller, Arguments... arguments) {
  auto* real = reinterpret_cast<CUptiResult (*)(Arguments...)>(FindRealFunction(name, caller));
  return real != nullptr ? real(arguments...) : CUPTI_ERROR_NOT_INITIALIZED;
}

void MakeWayForClient() {
  saw_linked_client = true;
  GiveUpCupti(
      "the job started a profiler of its own, such as torch.profiler, which comes first: capture "
      "when it has stopped");
}

}  // namespace

bool IsTracingKind(CUpti_ActivityKind kind) { return std::ranges::count(kTracingKinds, kind) != 0; }

bool SawLinkedClient() { return saw_linked_client; }

bool LinkedClientIsTracing() { return kinds_of_clients != 0; }

BufferCallbacks LinkedClientCallbacks() { return {clients_request, clients_complete}; }

// C linkage makes these the functions that cupti.h declares, whatever the namespace.
extern "C" {
#pragma GCC visibility push(default)

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* subscriber, CUpti_CallbackFunc callback,
                           void* userdata) {
  MakeWayForClient();
  return PassOn(__func__, __builtin_return_address(0), subscriber, callback, userdata);
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  MakeWayForClient();
  const CUptiResult result = PassOn(__func__, __builtin_return_address(0), request, complete);
  if (result == CUPTI_SUCCESS) {
    clients_complete = complete;
    clients_request = request;
  }
  return result;
}

// The bit is set first, so that a capture which starts right now either sees it or is ended here.
CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  const uint64_t bit = BitOfKind(kind) & ~kinds_of_clients.fetch_or(BitOfKind(kind));
  MakeWayForClient();
  const CUptiResult result = PassOn(__func__, __builtin_return_address(0), kind);
  if (result != CUPTI_SUCCESS) kinds_of_clients &= ~bit;
  return result;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  MakeWayForClient();
  const CUptiResult result = PassOn(__func__, __builtin_return_address(0), kind);
  kinds_of_clients &= ~BitOfKind(kind);
  return result;
}

#pragma GCC visibility pop
}

}  // namespace planetrace::agent
