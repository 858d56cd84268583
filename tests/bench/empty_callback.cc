// An operator callback that does nothing: the least that PyTorch charges any tracer. A Python job
// loads this with ctypes, after it has imported PyTorch.
#include <dlfcn.h>

#include "tracer/torch/libtorch.h"

namespace {

namespace agent = planetrace::agent;

template <typename Function>
Function FindInTorch(const char* symbol) {
  return reinterpret_cast<Function>(
      dlsym(dlopen(agent::kTorchLibrary, RTLD_NOW | RTLD_NOLOAD), symbol));
}

void EndNothing(const agent::RecordFunction& /*function*/, agent::Observation* /*observation*/) {}

}  // namespace

extern "C" uint64_t add_empty_callback(bool needs_inputs) {
  const auto add = FindInTorch<decltype(agent::Libtorch::add_global_callback)>(
      "_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE");
  return add({.start = agent::ObserveNothing, .end = EndNothing, .needs_inputs = needs_inputs});
}

extern "C" void remove_callback(uint64_t handle) {
  FindInTorch<decltype(agent::Libtorch::remove_callback)>("_ZN2at14removeCallbackEm")(handle);
}
