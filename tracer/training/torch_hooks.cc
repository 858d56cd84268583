#include "tracer/training/torch_hooks.h"

#include <initializer_list>
#include <utility>

#include "tracer/python/builtin_wrapper.h"
#include "tracer/python/function_wrapper.h"
#include "tracer/training/loop.h"
#include "tracer/training/optimizer_identity.h"
#include "tracer/training/step_names.h"

namespace planetrace::agent {
namespace {

// Ranges like "step 12" are steps once their numbers have gone up by one this often in a row.
constexpr int kCountsForSteps = 3;

enum RangeRole { kLoaderRange, kOptimizerRange, kMarkerRange, kNoRole };

struct TorchRanges {
  // For each role, a reference to the handle of the range that is open, or null.
  PyObject* handles[kNoRole];
  CalleeId optimizer;
  int64_t last_number;  // In the name of a range.
  int times_counted_up;
  // A __torch_function__ mode passes the call on, so it comes here a second time.
  bool is_entering;
};
__thread TorchRanges torch_ranges __attribute__((tls_model("initial-exec")));

std::atomic<bool> torch_hooks_failed;

void EndRole(RangeRole role) {
  if (role == kLoaderRange) EndPhase(Phase::kLoading);
  if (role == kOptimizerRange) EndOptimizerStep(torch_ranges.optimizer);
  if (role == kMarkerRange) EndMarkedStep();
}

void ReleaseHandle(RangeRole role) {
  python.decref(std::exchange(torch_ranges.handles[role], nullptr));
}

// A KeyboardInterrupt can keep a range from being exited. Its handle then has no other owner.
void EndAbandonedRanges() {
  for (const RangeRole role : {kLoaderRange, kOptimizerRange, kMarkerRange}) {
    const PyObject* handle = torch_ranges.handles[role];
    // From 3.14 on, the upper half of the count holds flags.
    if (handle == nullptr || static_cast<uint32_t>(handle->references) != 1) continue;
    EndRole(role);
    ReleaseHandle(role);
  }
}

bool BeginNumberedStep(const NamedStep& step) {
  TorchRanges& ranges = torch_ranges;
  if (ranges.handles[kMarkerRange] != nullptr) return false;  // It numbers a part of a step.
  const bool counts_up = step.number - 1 == std::exchange(ranges.last_number, step.number);
  // Once they have proved to be steps, they may start over with each epoch.
  if (ranges.times_counted_up < kCountsForSteps) {
    ranges.times_counted_up = counts_up ? ranges.times_counted_up + 1 : 0;
  }
  const bool is_step = step.name == "ProfilerStep" || ranges.times_counted_up == kCountsForSteps;
  return is_step && BeginMarkedStep(StepSource::kNumberedRange, step.name, step.number);
}

RangeRole BeginRole(std::string_view name) {
  if (name.starts_with("enumerate(DataLoader)")) {
    return BeginPhase(Phase::kLoading) ? kLoaderRange : kNoRole;
  }
  if (name.starts_with("Optimizer.step#")) {
    // An optimizer that wraps another is still one step.
    if (!BeginPhase(Phase::kOptimizer)) return kNoRole;
    torch_ranges.optimizer = IdentifyOptimizer(name);
    return kOptimizerRange;
  }
  if (const std::optional<NamedStep> step = ParseStepAnnotation(name)) {
    return BeginMarkedStep(StepSource::kMarker, step->name, step->number) ? kMarkerRange : kNoRole;
  }
  const std::optional<NamedStep> step = ParseNumberedStep(name);
  return step && BeginNumberedStep(*step) ? kMarkerRange : kNoRole;
}

// torch.ops.profiler._record_function_enter_new(name, args), which returns the range's handle.
struct EnterRange {
  template <typename Call>
  static PyObject* Around(PyObject* name, Call call) {
    if (torch_ranges.is_entering) return call();
    EndAbandonedRanges();
    const RangeRole role = BeginRole(TextIn(name));
    if (role == kNoRole) return call();
    ReleaseHandle(role);
    torch_ranges.is_entering = true;
    PyObject* handle = call();
    torch_ranges.is_entering = false;
    if (handle == nullptr) {
      EndRole(role);
    } else {
      python.incref(torch_ranges.handles[role] = handle);
    }
    return handle;
  }
};

// torch.ops.profiler._record_function_exit._RecordFunction(handle)
struct ExitRange {
  template <typename Call>
  static PyObject* Around(PyObject* handle, Call call) {
    PyObject* result = call();
    for (const RangeRole role : {kLoaderRange, kOptimizerRange, kMarkerRange}) {
      if (handle == nullptr || handle != torch_ranges.handles[role]) continue;
      EndRole(role);
      ReleaseHandle(role);
    }
    return result;
  }
};

// Runs `Hook::Around(first argument, call)` for each call of a function that pybind11 has made.
// Its releases take their arguments in two ways.
template <typename Hook>
struct PybindHook {
  static PyObject* WithTuple(PyObject* self, PyObject* args, PyObject* keywords) {
    return Hook::Around(ArgumentAt(args, 0), [&] { return real_with_tuple(self, args, keywords); });
  }
  static PyObject* WithArray(PyObject* self, PyObject* const* args, ssize_t count,
                             PyObject* names) {
    return Hook::Around(count > 0 ? args[0] : nullptr,
                        [&] { return real_with_array(self, args, count, names); });
  }

  // `function` may be null.
  static bool Install(PyObject* function) {
    if (function != nullptr && function->type == python.builtin_type) {
      // pybind11 makes a definition on the heap for each function.
      auto& definition =
          *const_cast<PyMethodDef*>(reinterpret_cast<PyCFunctionObject*>(function)->definition);
      WrapDefinition(definition, kMethodVarArgs | kMethodKeywords, WithTuple, real_with_tuple);
      WrapDefinition(definition, kMethodFastCall | kMethodKeywords, WithArray, real_with_array);
    }
    return real_with_tuple != nullptr || real_with_array != nullptr;
  }

  static inline decltype(WithTuple)* real_with_tuple;
  static inline decltype(WithArray)* real_with_array;
};

PyObject* (*real_run_backward)(PyObject* engine, PyObject* args, PyObject* keywords);

PyObject* RunBackward(PyObject* engine, PyObject* args, PyObject* keywords) {
  const bool is_outermost = BeginPhase(Phase::kBackward);
  PyObject* result = real_run_backward(engine, args, keywords);
  if (is_outermost) EndPhase(Phase::kBackward);
  return result;
}

// `method` may be null. Its definition may lie in read-only memory, so it is given a copy.
bool HookRunBackward(PyObject* method) {
  static PyMethodDef copy;
  if (real_run_backward == nullptr && method != nullptr && method->type == python.descriptor_type) {
    auto& definition =
        *reinterpret_cast<PyMethodDef**>(reinterpret_cast<char*>(method) + kDescriptorDefinitionAt);
    copy = *definition;
    WrapDefinition(copy, kMethodVarArgs | kMethodKeywords, RunBackward, real_run_backward);
    definition = &copy;
  }
  return real_run_backward != nullptr;
}

// Follows attributes from `object`. Returns a new reference, or null.
PyObject* AttributePath(PyObject* object, std::initializer_list<const char*> names) {
  python.incref(object);
  for (const char* name : names) {
    const Reference owner(object);
    if (!owner) return nullptr;
    object = python.attribute(owner.get(), name);
  }
  return object;
}

}  // namespace

void HookTorch(PyObject* torch) {
  const Reference backward(AttributePath(torch, {"_C", "_ImperativeEngine", "run_backward"}));
  const Reference exit(
      AttributePath(torch, {"ops", "profiler", "_record_function_exit", "_RecordFunction", "_op"}));
  const Reference enter(
      AttributePath(torch, {"ops", "profiler", "_record_function_enter_new", "_op"}));
  // A range must never be seen to begin unless its end will be.
  const bool has_ranges =
      PybindHook<ExitRange>::Install(exit.get()) && PybindHook<EnterRange>::Install(enter.get());
  torch_hooks_failed = !HookRunBackward(backward.get()) || !has_ranges;
}

bool TorchHooksFailed() { return torch_hooks_failed; }

}  // namespace planetrace::agent
