#include "tracer/training/framework_hooks.h"

#include "tracer/python/function_wrapper.h"
#include "tracer/training/compiler_hooks.h"
#include "tracer/training/jax_hooks.h"
#include "tracer/training/loop.h"
#include "tracer/training/torch_hooks.h"

namespace planetrace::agent {
namespace {

// A function that a release lacks is passed over.
constinit WatchedFunction framework_functions[] = {
    {"torch._dynamo.convert_frame", nullptr, "_compile", CompileTorchFrame},
    {"torch._dynamo.convert_frame", nullptr, "get_and_maybe_log_recompilation_reasons",
     CallThen<AfterTorchFindsReasons>},
    {"torch._inductor.compile_fx", nullptr, "compile_fx_backward", CompileTorchBackward},
    {"jax._src.dispatch", "LogElapsedTimeContextManager", "__enter__", BeginJaxStage},
    {"jax._src.dispatch", "LogElapsedTimeContextManager", "__exit__", EndJaxStage},
    {"jax._src.pjit", nullptr, "_cpp_pjit", CallThen<AfterJaxMakesJit>},
    {"jax._src.profiler", "StepTraceAnnotation", "__init__", BeginJaxStep},
    {"jax._src.profiler", "StepTraceAnnotation", "__exit__", EndJaxStep},
};

}  // namespace

void HookFrameworkModule(std::string_view module, PyObject* globals) {
  // Until `ops` is there, looking for it would run the lazy imports of a half-made module.
  if (module == "torch" && python.dict_item(globals, "ops") != nullptr) {
    if (PyObject* torch = python.dict_item(python.modules(), "torch")) HookTorch(torch);
  }
  for (WatchedFunction& watched : framework_functions) {
    if (watched.module == module) WrapWatchedFunction(globals, watched);
  }
}

void HookLoadedFrameworks() {
  const auto hook = [](std::string_view name) {
    PyObject* module = python.dict_item(python.modules(), name.data());
    const Reference globals(module == nullptr ? nullptr : python.attribute(module, "__dict__"));
    if (!globals) return;
    CountStepsFromCapture();
    HookFrameworkModule(name, globals.get());
  };
  hook("torch");
  for (const WatchedFunction& watched : framework_functions) hook(watched.module);
}

}  // namespace planetrace::agent
