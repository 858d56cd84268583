// Commands with which the job plays another profiler, as a framework's own would.

#include <cupti.h>
#include <dlfcn.h>

#include "tests/fakes/job/command.h"

namespace fakes::job {
namespace {

constexpr size_t kBufferBytes = 1 << 20;

void* cupti = nullptr;
CUpti_SubscriberHandle subscriber = nullptr;

void Load(const Arguments& arguments) {
  if (cupti != nullptr) return;
  const std::string path = arguments.Text("path", ProgramFolder() + "/cupti/libcupti.so.13");
  cupti = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (cupti == nullptr) throw std::runtime_error(dlerror());
}

template <typename Function, typename... Parameters>
void Call(const Arguments& arguments, const char* name, Parameters... parameters) {
  Load(arguments);
  const CUptiResult result = reinterpret_cast<Function*>(dlsym(cupti, name))(parameters...);
  if (result != CUPTI_SUCCESS) throw std::runtime_error(std::to_string(result));
}

void Subscribe(const Arguments& arguments) {
  const CUpti_CallbackFunc ignore = [](void*, CUpti_CallbackDomain, uint32_t, const void*) {};
  Call<decltype(cuptiSubscribe)>(arguments, "cuptiSubscribe", &subscriber, ignore, nullptr);
}

void Unsubscribe(const Arguments& arguments) {
  Call<decltype(cuptiUnsubscribe)>(arguments, "cuptiUnsubscribe", subscriber);
}

// Its buffers are never freed, since it may be handed another client's.
void StealBuffers(const Arguments& arguments) {
  const auto request = [](uint8_t** buffer, size_t* size, size_t* max_records) {
    *buffer = new uint8_t[kBufferBytes];
    *size = kBufferBytes;
    *max_records = 0;
  };
  const auto complete = [](CUcontext, uint32_t, uint8_t*, size_t, size_t) {};
  Call<decltype(cuptiActivityRegisterCallbacks)>(arguments, "cuptiActivityRegisterCallbacks",
                                                 +request, +complete);
}

void* framework = nullptr;

void LoadFramework(const Arguments& arguments) {
  Load(arguments);
  framework =
      dlopen((ProgramFolder() + "/frameworks/" + arguments.Word(0)).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (framework == nullptr) throw std::runtime_error(dlerror());
}

void StartProfiler(const Arguments& arguments) {
  const auto start = reinterpret_cast<int (*)(const char*)>(dlsym(framework, "StartProfiler"));
  if (const int error = start(arguments.text().c_str()))
    throw std::runtime_error(std::to_string(error));
}

void StopProfiler(const Arguments& /*arguments*/) {
  Reply(reinterpret_cast<int (*)()>(dlsym(framework, "StopProfiler"))());
}

}  // namespace

Commands ProfilerCommands() {
  return {{"load-cupti", Load},
          {"load-framework", LoadFramework},
          {"profiler-start", StartProfiler},
          {"profiler-stop", StopProfiler},
          {"subscribe", Subscribe},
          {"unsubscribe", Unsubscribe},
          {"steal-buffers", StealBuffers}};
}

}  // namespace fakes::job
