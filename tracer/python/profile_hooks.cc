#include "tracer/python/profile_hooks.h"

#include <sched.h>

#include "tracer/python/calls.h"
#include "tracer/python/frames.h"

namespace planetrace::agent {
namespace {

using ProfileFunction = int (*)(PyObject* object, const void* frame, int event, PyObject* arg);

enum ProfileEvent { kCall = 0, kReturn = 3, kCCall = 4, kCException = 5, kCReturn = 6 };

// More of PyThreadState. These two versions take security fixes only, so nothing moves.
struct ProfileLayout {
  int c_frame, profile_function, trace_function, profile_object;
};
constexpr ProfileLayout kProfileLayout310 = {48, 56, 64, 72};
constexpr ProfileLayout kProfileLayout311 = {56, 64, 72, 80};
constexpr int kInHookAt = 44;
constexpr int kInterpreterFrameAt = 24;  // In 3.11's frame object.
constexpr int kTypeNameAt = 24;
constexpr int kTypeCallAt = 128;
constexpr int kTypeBaseAt = 256;

bool Is310() { return python.layout.minor == 10; }
const ProfileLayout& ThreadFields() { return Is310() ? kProfileLayout310 : kProfileLayout311; }

bool has_profile_hooks;
PyInterpreterState* hooked_interpreter;
uint64_t newest_hooked_id;
// The job's own profile functions. They are few: one serves all that are written in Python.
ProfileFunction chained[4];

void Unhook(PyThreadState* thread);

inline const void* CodeOf(const void* frame) {
  if (!Is310()) frame = FieldAt<const void*>(frame, kInterpreterFrameAt);
  return FieldAt<const void*>(frame, python.layout.frame.code);
}

int Hook(PyObject* /*object*/, const void* frame, int event, PyObject* arg) {
  if (!has_profile_hooks) [[unlikely]] {
    Unhook(python.current_thread());  // The job had saved it, and has put it back.
  } else if (event == kCall) {
    OnFunctionEntry(CodeOf(frame));
  } else if (event == kReturn) {
    OnFunctionExit(CodeOf(frame));
  } else if (event == kCCall) {
    OnBuiltinEntry(*reinterpret_cast<PyCFunctionObject*>(arg)->definition);
  } else if (event == kCReturn || event == kCException) {
    OnBuiltinExit();
    // If that call started a thread, the thread is still waiting for the GIL.
    const PyThreadState* newest = python.newest_thread(hooked_interpreter);
    if (FieldAt<uint64_t>(newest, python.layout.thread.serial) > newest_hooked_id) [[unlikely]] {
      AddProfileHooks();
    }
  }
  return 0;
}

template <size_t kIndex>
int HookThenChained(PyObject* object, const void* frame, int event, PyObject* arg) {
  Hook(object, frame, event, arg);
  return chained[kIndex](object, frame, event, arg);
}
constexpr ProfileFunction kChainingHooks[] = {HookThenChained<0>, HookThenChained<1>,
                                              HookThenChained<2>, HookThenChained<3>};

// What the thread would have without us.
ProfileFunction WithoutHook(ProfileFunction function) {
  for (size_t i = 0; i < std::size(chained); ++i) {
    if (function == kChainingHooks[i]) return chained[i];
  }
  return function == Hook ? nullptr : function;
}

ProfileFunction WithHook(ProfileFunction function) {
  if (function == nullptr) return Hook;
  for (size_t i = 0; i < std::size(chained); ++i) {
    if (chained[i] == nullptr) chained[i] = function;
    if (chained[i] == function) return kChainingHooks[i];
  }
  ReportLoss(Source::kPython,
             "a thread's Python calls are missing, since the job has had too many other profilers");
  return function;
}

// Those of sys.setprofile and cProfile can. Another, such as torch.profiler's, may remove itself
// only if it finds its own function in place, and would then be called after it was freed.
bool CanBeChained(const PyThreadState* thread) {
  const auto* object = FieldAt<const PyObject*>(thread, ThreadFields().profile_object);
  if (object == nullptr) return false;
  for (const void* type = object->type; type != nullptr; type = FieldAt<void*>(type, kTypeBaseAt)) {
    if (strcmp(FieldAt<const char*>(type, kTypeNameAt), "_lsprof.Profiler") == 0) return true;
  }
  return FieldAt<void*>(object->type, kTypeCallAt) != nullptr;
}

// As _PyEval_SetProfile, less its audit event: that runs the job's code, which can let go of the
// GIL while we walk the list of threads.
void SetProfileFunction(PyThreadState* thread, ProfileFunction function) {
  const ProfileLayout& fields = ThreadFields();
  memcpy(reinterpret_cast<char*>(thread) + fields.profile_function, &function, sizeof function);
  const bool traces = FieldAt<int>(thread, kInHookAt) == 0 &&
                      (function != nullptr || FieldAt<void*>(thread, fields.trace_function));
  // The first byte of `use_tracing`, which 3.11 ORs into each opcode.
  *FieldAt<uint8_t*>(thread, fields.c_frame) = !traces ? 0 : Is310() ? 1 : 255;
}

void Unhook(PyThreadState* thread) {
  const auto function = FieldAt<ProfileFunction>(thread, ThreadFields().profile_function);
  if (WithoutHook(function) != function) SetProfileFunction(thread, WithoutHook(function));
}

// It may visit a thread twice.
template <typename Visitor>
void ForEachThreadWithGil(Visitor visit) {
  constexpr int kTries = 100;
  const FrameReader reader(FrameReader::Gil::kHeld);
  for (int tries = 1; !reader.ForEachThread(visit) && tries < kTries; ++tries) sched_yield();
}

}  // namespace

void AddProfileHooks() {
  const ProfileLayout& fields = ThreadFields();
  const uint64_t hooked_before = has_profile_hooks ? newest_hooked_id : 0;
  newest_hooked_id = hooked_before;
  has_profile_hooks = true;
  hooked_interpreter = python.main_interpreter();
  uint64_t new_threads = 0;
  ForEachThreadWithGil([&](PyThreadState* thread) {
    // A native thread needs no GIL to add itself, and 3.11 lists it before it is filled in.
    if (FieldAt<void*>(thread, fields.c_frame) == nullptr) return;
    const auto id = FieldAt<uint64_t>(thread, python.layout.thread.serial);
    if (id > newest_hooked_id) newest_hooked_id = id;
    if (id > hooked_before) ++new_threads;
    const auto function = FieldAt<ProfileFunction>(thread, fields.profile_function);
    if (WithoutHook(function) != function) return;
    if (function != nullptr && !CanBeChained(thread)) {
      return ReportLoss(
          Source::kPython,
          "Python calls are missing while a native profiler, such as torch.profiler with "
          "with_stack, runs: capture at another time, or use Python 3.12 or later");
    }
    SetProfileFunction(thread, WithHook(function));
    if (id > hooked_before || current_stack_check == 0) return;
    RecheckStacks();
    ReportLoss(
        Source::kPython,
        "the job set a thread's profile function, so up to 0.1 s of its Python calls are missing: "
        "capture while no other profiler starts or stops, or use Python 3.12 or later");
  });
  // Ids are consecutive.
  if (hooked_before != 0 && hooked_before + new_threads < newest_hooked_id) {
    Remark(
        Source::kPython,
        "native threads entered Python too briefly to be hooked, so any calls that they made are "
        "not shown: Python 3.12 and later show them");
  }
}

void RemoveProfileHooks() {
  AddProfileHooks();  // It says what was missed since the last time.
  has_profile_hooks = false;
  ForEachThreadWithGil(Unhook);
}

bool AnyThreadLacksProfileHook() {
  const FrameReader reader(FrameReader::Gil::kNotHeld);
  bool lacks = false;
  reader.ForEachThread([&](const PyThreadState* thread) {
    const auto function = reader.Field<ProfileFunction>(thread, ThreadFields().profile_function);
    lacks = lacks || WithoutHook(function) == function;
  });
  return lacks;
}

}  // namespace planetrace::agent
