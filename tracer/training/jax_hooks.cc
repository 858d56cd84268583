#include "tracer/training/jax_hooks.h"

#include "tracer/python/function_wrapper.h"
#include "tracer/training/loop.h"
#include "tracer/training/step_names.h"

namespace planetrace::agent {
namespace {

using Vectorcall = PyObject*(PyObject* function, PyObject* const* args, size_t count,
                             PyObject* names);

struct JaxThread {
  const PyObject* annotation;  // Of the step that is open. It is only compared.
  int64_t annotations_begun;
  bool is_in_jit;
};
__thread JaxThread jax_thread __attribute__((tls_model("initial-exec")));

Vectorcall* real_jit_call;  // The same for all jitted functions.

// Empty for anything but a plain number: converting an array would wait for its device.
std::optional<int64_t> PlainIntegerIn(PyObject* object) {
  const std::string_view type = object == nullptr ? "" : TypeNameOf(object);
  if (type != "int" && !type.starts_with("numpy.int") && !type.starts_with("numpy.uint")) {
    return std::nullopt;
  }
  const long number = python.as_long(object);
  python.clear_error();
  return number;
}

void DescribeJitStep(void* function, EventDescription& step) {
  const Reference name(python.attribute(static_cast<PyObject*>(function), "__name__"));
  const std::string_view text = TextIn(name.get());
  step.SetText(text.empty() ? "step" : text);
}

// A jitted function that calls another does so only while it is traced.
template <StepSource kSource>
PyObject* CallJit(PyObject* function, PyObject* const* args, size_t count, PyObject* names) {
  if (jax_thread.is_in_jit) return real_jit_call(function, args, count, names);
  jax_thread.is_in_jit = true;
  PyObject* result = real_jit_call(function, args, count, names);
  jax_thread.is_in_jit = false;
  if (result != nullptr) OnJitCalled(kSource, function, DescribeJitStep);
  return result;
}

// Where the object keeps the function that calls it. Null if its type has no such place.
Vectorcall** VectorcallOf(PyObject* object) {
  constexpr int kVectorcallOffsetAt = 56;  // PyTypeObject::tp_vectorcall_offset
  const auto offset = FieldAt<ssize_t>(object->type, kVectorcallOffsetAt);
  if (offset <= 0) return nullptr;
  return reinterpret_cast<Vectorcall**>(reinterpret_cast<char*>(object) + offset);
}

bool IsOfJaxLibrary(PyObject* function) {
  const Reference module(python.attribute(function, "__module__"));
  const std::string_view name = TextIn(module.get());
  return name.starts_with("jax.") || name.starts_with("optax.") || name.starts_with("flax.");
}

}  // namespace

PyObject* BeginJaxStep(PyObject* original, PyObject* args, PyObject* keywords) {
  PyObject* result = python.call(original, args, keywords);
  if (result == nullptr) return nullptr;
  const auto keyword = [&](const char* key) {
    return keywords == nullptr ? nullptr : python.dict_item(keywords, key);
  };
  PyObject* name = ArgumentAt(args, 1);
  const int64_t number = PlainIntegerIn(keyword("step_num")).value_or(jax_thread.annotations_begun);
  if (BeginMarkedStep(StepSource::kMarker, TextIn(name != nullptr ? name : keyword("name")),
                      number)) {
    jax_thread.annotation = ArgumentAt(args, 0);
    ++jax_thread.annotations_begun;
  }
  return result;
}

PyObject* EndJaxStep(PyObject* original, PyObject* args, PyObject* keywords) {
  if (ArgumentAt(args, 0) == jax_thread.annotation) {
    jax_thread.annotation = nullptr;
    EndMarkedStep();
  }
  return python.call(original, args, keywords);
}

void AfterJaxMakesJit(PyObject* /*args*/, PyObject* function) {
  Vectorcall** call = VectorcallOf(function);
  if (call == nullptr || *call == nullptr || IsOfJaxLibrary(function)) return;
  if (real_jit_call == nullptr) real_jit_call = *call;
  if (*call != real_jit_call) return;
  const Reference name(python.attribute(function, "__name__"));
  *call = IsNamedLikeTrainingStep(TextIn(name.get())) ? CallJit<StepSource::kTrainingJit>
                                                      : CallJit<StepSource::kAnyJit>;
}

}  // namespace planetrace::agent
