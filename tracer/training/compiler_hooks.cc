#include "tracer/training/compiler_hooks.h"

#include <cstdio>
#include <utility>

#include "tracer/python/function_wrapper.h"
#include "tracer/training/loop.h"

namespace planetrace::agent {
namespace {

struct CompilingThread {
  EventDescription* reason;   // Its text says why Dynamo compiles the frame again.
  const PyObject* jax_stage;  // The context that is open. It is only compared.
};
__thread CompilingThread compiling_thread __attribute__((tls_model("initial-exec")));

EventDescription CompilationBy(const char* compiler, const char* stage, std::string_view function) {
  EventDescription description{.name = "compilation",
                               .labels = {{"compiler", compiler}, {"stage", stage}},
                               .text_key = "function"};
  description.SetText(function);
  return description;
}

// Dynamo skips the frames of PyTorch's own modules, so it compiles one through a function of its
// own that calls `fn`. The module's class then says more than that function does.
std::string_view WrappedModuleIn(std::string_view file, PyObject* locals) {
  if (!file.ends_with("_dynamo/external_utils.py") || locals == nullptr) return {};
  const Reference wrapped(python.call_method(locals, "get", "s", "fn"));
  if (!wrapped) return {};
  const void* type = wrapped.get()->type;
  const bool is_function = type == python.function_type || type == python.bound_method_type;
  return is_function || wrapped.get() == python.none ? "" : TypeNameOf(wrapped.get());
}

// The function is named like "model.py:12 Net.forward".
EventDescription DescribeTorchFrame(PyObject* args) {
  EventDescription description = CompilationBy("torch.compile", nullptr, "");
  PyObject* code = ArgumentAt(args, 0);
  if (code == nullptr || code->type != python.code_type) return description;
  const Reference file(python.attribute(code, "co_filename"));
  const Reference line(python.attribute(code, "co_firstlineno"));
  const Reference name(
      python.attribute(code, python.layout.minor > 10 ? "co_qualname" : "co_name"));
  const std::string_view path = TextIn(file.get());
  const std::string_view module = WrappedModuleIn(path, ArgumentAt(args, 2));
  char text[2 * sizeof description.text];
  snprintf(text, sizeof text, "%s:%ld %s", path.data() + (path.rfind('/') + 1),
           line ? python.as_long(line.get()) : 0, TextIn(name.get()).data());
  description.SetText(module.empty() ? text : module);
  return description;
}

// Null for a context that times something else.
const char* JaxStageOf(std::string_view event) {
  if (event.ends_with("/jaxpr_trace_duration")) return "tracing";
  if (event.ends_with("/jaxpr_to_mlir_module_duration")) return "lowering";
  return event.ends_with("/backend_compile_duration") ? "XLA" : nullptr;
}

}  // namespace

PyObject* CompileTorchFrame(PyObject* original, PyObject* args, PyObject* keywords) {
  if (!BeginCompilation(DescribeTorchFrame(args))) return python.call(original, args, keywords);
  EventDescription reason;
  compiling_thread.reason = &reason;
  PyObject* result = python.call(original, args, keywords);
  compiling_thread.reason = nullptr;
  const planetrace_arg arg = TextArg("reason", reason.text);
  EndCompilation(reason.text[0] == '\0' ? Args() : Args(&arg, 1));
  return result;
}

PyObject* CompileTorchBackward(PyObject* original, PyObject* args, PyObject* keywords) {
  const bool is_outermost =
      BeginCompilation(CompilationBy("torch.compile", nullptr, "backward pass"));
  PyObject* result = python.call(original, args, keywords);
  if (is_outermost) EndCompilation({});
  return result;
}

void AfterTorchFindsReasons(PyObject* /*args*/, PyObject* reasons) {
  if (compiling_thread.reason == nullptr || reasons->type != python.list_type ||
      python.list_size(reasons) == 0) {
    return;
  }
  // Its first line has the guard, and then a comment with the source that made the guard.
  const std::string_view text = TextIn(python.list_item(reasons, 0));
  const size_t size = std::min({text.size(), text.find('\n'), text.find("  # ")});
  compiling_thread.reason->SetText({text.data(), size});
}

PyObject* BeginJaxStage(PyObject* original, PyObject* args, PyObject* keywords) {
  PyObject* result = python.call(original, args, keywords);
  PyObject* context = result == nullptr ? nullptr : ArgumentAt(args, 0);
  if (context == nullptr) return result;
  const Reference event(python.attribute(context, "event"));
  const Reference name(python.attribute(context, "fun_name"));
  std::string_view function = TextIn(name.get());
  // The later stages name the module that is made of the function.
  if (constexpr std::string_view kOpening = "jit("; function.starts_with(kOpening)) {
    function.remove_prefix(kOpening.size());
    if (function.ends_with(')')) function.remove_suffix(1);
  }
  const char* stage = JaxStageOf(TextIn(event.get()));
  if (stage != nullptr && BeginCompilation(CompilationBy("JAX", stage, function))) {
    compiling_thread.jax_stage = context;
  }
  return result;
}

PyObject* EndJaxStage(PyObject* original, PyObject* args, PyObject* keywords) {
  if (const PyObject* context = ArgumentAt(args, 0);
      context && context == compiling_thread.jax_stage) {
    compiling_thread.jax_stage = nullptr;
    EndCompilation({});
  }
  return python.call(original, args, keywords);
}

}  // namespace planetrace::agent
