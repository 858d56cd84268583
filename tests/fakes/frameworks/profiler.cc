// A framework's own profiler, which counts the kernels that CUPTI gives it. It is built three
// times:
//
//   libkineto.so            PyTorch's. It is linked against CUPTI, and need not subscribe.
//   old/xla_cuda_plugin.so  XLA's, which finds CUPTI's functions with dlsym.
//   new/xla_cuda_plugin.so  The same, but it shares CUPTI through the scoped API where it can.

#include <cupti.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <string_view>

namespace {

constexpr size_t kBufferBytes = 1 << 20;
constexpr CUpti_ActivityKind kKernels = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;

CUpti_SubscriberHandle subscriber = nullptr;
bool is_scoped = false;
std::atomic<int> kernels = 0;

template <typename... Arguments>
CUptiResult CallByName(const char* name, Arguments... arguments) {
  void* cupti = dlopen("libcupti.so.13", RTLD_NOW | RTLD_NOLOAD);
  return reinterpret_cast<CUptiResult (*)(Arguments...)>(dlsym(cupti, name))(arguments...);
}

#ifdef FAKE_KINETO
#define CUPTI(name, ...) name(__VA_ARGS__)
#else
#define CUPTI(name, ...) CallByName(#name, __VA_ARGS__)
#endif

void Ignore(void* /*data*/, CUpti_CallbackDomain /*domain*/, uint32_t /*id*/,
            const void* /*call*/) {}

void Request(uint8_t** buffer, size_t* size, size_t* max_records) {
  *buffer = static_cast<uint8_t*>(std::calloc(kBufferBytes, 1));
  *size = kBufferBytes;
  *max_records = 0;
}

// Handed a buffer that is not its own, it crashes in free.
void Complete(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*size*/,
              size_t used) {
  CUpti_Activity* record = nullptr;
  while ((is_scoped ? CallByName("cuptiActivityGetNextRecord_v2", subscriber, buffer, used, &record)
                    : CUPTI(cuptiActivityGetNextRecord, buffer, used, &record)) == CUPTI_SUCCESS) {
    if (record->kind == kKernels && reinterpret_cast<CUpti_ActivityKernel9*>(record)->end != 0)
      ++kernels;
  }
  std::free(buffer);
}

CUptiResult StartScoped(bool allows_others) {
  uint64_t params[] = {40, 0, 0, 0, allows_others};
  if (const CUptiResult error =
          CallByName("cuptiSubscribe_v2", &subscriber, Ignore, nullptr, params)) {
    return error;
  }
  is_scoped = true;
  CallByName(
      "cuptiActivityRegisterCallbacks_v2", subscriber,
      +[](uint8_t** buffer, size_t* size, size_t* most, void*) { Request(buffer, size, most); },
      +[](uint8_t* buffer, size_t size, size_t used, void*) {
        Complete(nullptr, 0, buffer, size, used);
      });
  return CallByName("cuptiActivityEnable_v2", subscriber, kKernels, nullptr);
}

}  // namespace

// `how` is empty, or one of: "unsubscribed"; "registered", which also counts on its earlier
// callbacks; "scoped" and "scoped-alone". Returns CUPTI's error.
extern "C" int StartProfiler(const char* text) {
  const std::string_view how = text;
  kernels = 0;
  is_scoped = false;
  if (how.starts_with("scoped")) return StartScoped(how == "scoped");
#ifdef FAKE_XLA_SHARES_CUPTI
  const char* flags = std::getenv("XLA_FLAGS");
  uint32_t version = 0;
  CUPTI(cuptiGetVersion, &version);
  if (version >= 130300 &&
      std::string_view(flags ? flags : "") != "--xla_gpu_enable_cupti_multi_subscriber=false") {
    if (const CUptiResult result = StartScoped(true); result != CUPTI_ERROR_NOT_SUPPORTED)
      return result;
  }
#endif
  CUptiResult error =
      how.empty() ? CUPTI(cuptiSubscribe, &subscriber, Ignore, nullptr) : CUPTI_SUCCESS;
  if (!error && how != "registered")
    error = CUPTI(cuptiActivityRegisterCallbacks, Request, Complete);
  return error ? error : CUPTI(cuptiActivityEnable, kKernels);
}

// Returns the kernels that it saw.
extern "C" int StopProfiler() {
  if (is_scoped) {
    CallByName("cuptiActivityDisable_v2", subscriber, kKernels, nullptr);
  } else {
    CUPTI(cuptiActivityDisable, kKernels);
  }
  CUPTI(cuptiActivityFlushAll, uint32_t{CUPTI_ACTIVITY_FLAG_FLUSH_FORCED});
  if (subscriber != nullptr) CUPTI(cuptiUnsubscribe, subscriber);
  subscriber = nullptr;
  return kernels;
}
