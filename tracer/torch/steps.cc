#include "tracer/torch/steps.h"

#include <algorithm>

#include "tracer/agent/events.h"
#include "tracer/python/frames.h"

namespace planetrace::agent {
namespace {

struct StepThread {
  uint32_t other_count;
  int64_t next_number;
  planetrace_handle open_step;
  OptimizerId pacer;
  OptimizerId others[4];  // The first few besides the pacer that ran in the open step.
};
__thread StepThread step_thread __attribute__((tls_model("initial-exec")));

// PyGILState_GetThisThreadState, which needs no GIL.
std::atomic<PyThreadState* (*)()> own_python_thread;

// Null unless `object` is a tuple that has one.
const void* FirstItemOf(const FrameReader& reader, const void* object) {
  constexpr int kTypeNameAt = 24;
  constexpr int kSizeAt = 16;
  const int items_at = python.layout.minor < 14 ? 24 : 32;  // 3.14 keeps a hash before them.
  const void* type = reader.Field(object, offsetof(PyObject, type));
  const char* type_name = reader.Field<const char*>(type, kTypeNameAt);
  const bool is_tuple = type_name != nullptr && strcmp(type_name, "tuple") == 0;
  return is_tuple && reader.Field<ssize_t>(object, kSizeAt) > 0 ? reader.Field(object, items_at)
                                                                : nullptr;
}

// PyTorch opens the range in `wrapper(*args, **kwargs)`, a few frames up, where args[0] is the
// optimizer. Returns null if there is no such frame.
const void* FindOptimizerObject() {
  constexpr int kFramesSearched = 8;
  const auto own_thread = own_python_thread.load(std::memory_order_acquire);
  if (own_thread == nullptr) return nullptr;
  // The GIL is not held, but only this thread changes its own frames, and they keep alive all that
  // is read here. So plain reads are safe.
  const FrameReader reader(FrameReader::Gil::kHeld);
  const void* optimizer = nullptr;
  reader.ForEachFrame(own_thread(), kFramesSearched, [&](const void* frame, const void* code) {
    FunctionName name;
    reader.NameOf(code, name);
    const bool is_wrapper = strstr(name, "optim/optimizer.py:") != nullptr &&
                            std::string_view(name).ends_with("wrapper");
    if (is_wrapper) optimizer = FirstItemOf(reader, reader.FirstLocalOf(frame));
    return !is_wrapper;
  });
  return optimizer;
}

void BeginNextStep(OptimizerId pacer, Args end_args) {
  StepThread& thread = step_thread;
  End(Track::kSteps, thread.open_step, end_args);
  const planetrace_arg number = {nullptr, PLANETRACE_ARG_STEP, 0, {.as_int = thread.next_number++}};
  thread.open_step = Begin(Track::kSteps, Name::Interned("step"), {&number, 1});
  thread.pacer = pacer;
  thread.other_count = 0;
}

}  // namespace

void PrepareToFindSteps() {
  if (own_python_thread != nullptr || KnownPythonSupport() != PythonSupport::kSupported) return;
  PyThreadState* (*function)() = nullptr;
  if (FindSymbol(RTLD_DEFAULT, "PyGILState_GetThisThreadState", function)) {
    own_python_thread = function;
  }
}

OptimizerId IdentifyOptimizer(std::string_view range_name) {
  if (const void* object = FindOptimizerObject()) return reinterpret_cast<uintptr_t>(object);
  OptimizerId id = 0;
  for (const char letter : range_name) id = id * 31 + static_cast<unsigned char>(letter);
  return id << 1 | 1;  // No object's address is odd.
}

void OnOptimizerStepped(OptimizerId optimizer) {
  StepThread& thread = step_thread;
  if (thread.pacer == 0 || thread.pacer == optimizer) return BeginNextStep(optimizer, {});
  OptimizerId* const end = thread.others + thread.other_count;
  if (std::find(thread.others, end, optimizer) != end) {
    const planetrace_arg cut = TextArg("cut", "not one iteration");
    return BeginNextStep(optimizer, {&cut, 1});
  }
  if (thread.other_count < std::size(thread.others))
    thread.others[thread.other_count++] = optimizer;
}

void ForgetSteps() {
  step_thread = {};
  ForgetOpenScopes(Track::kSteps);
}

}  // namespace planetrace::agent
