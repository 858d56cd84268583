#include "tracer/training/gc_hook.h"

#include <utility>

#include "tracer/python/builtin_wrapper.h"
#include "tracer/python/function_wrapper.h"
#include "tracer/training/runs.h"

namespace planetrace::agent {
namespace {

constexpr long kOldestGeneration = 2;
constexpr int64_t kBriefCollectionNs = 1'000'000;

// The interpreter runs one collection at a time. The GIL guards all of this.
struct Collection {
  uint32_t run = 0;  // 0 unless one is under way, and is being recorded.
  long generation = 0;
  planetrace_handle scope = 0;  // For the oldest generation.
  uint64_t start_ticks = 0;
  int64_t start_ns = 0;
};
struct UnwrittenCollections {
  uint32_t run = 0;
  int64_t count = 0;
  int64_t ns = 0;
};
struct GcLists {
  PyObject** in_interpreter = nullptr;  // _gc_runtime_state::callbacks
  PyObject* jobs = nullptr;
  PyObject* agents = nullptr;
};
constinit Collection gc_collection;
constinit UnwrittenCollections unwritten_collections;
constinit GcLists gc_lists;

std::atomic<bool> gc_hook_is_wanted;
std::atomic<GcHookState> gc_hook_state;

Name CollectionName() { return Name::Interned("garbage collection"); }

void BeginCollection(PyObject* info) {
  gc_collection = {.run = JoinTrainingRun()};
  if (gc_collection.run == 0) return;
  PyObject* generation = info == nullptr ? nullptr : python.dict_item(info, "generation");
  gc_collection.generation = generation == nullptr ? 0 : python.as_long(generation);
  if (gc_collection.generation == kOldestGeneration) {
    // It may last for seconds, so a capture that ends meanwhile must know that it has begun.
    const planetrace_arg arg = IntArg("generation", kOldestGeneration);
    gc_collection.scope = Begin(Track::kPauses, CollectionName(), {&arg, 1});
  } else {
    gc_collection.start_ticks = Ticks();
    gc_collection.start_ns = abi::ReadClockNs(CLOCK_MONOTONIC);
  }
}

void EndCollection() {
  const Collection ended = std::exchange(gc_collection, {});
  if (ended.run == 0 || ended.run != TrainingRun()) return;
  if (ended.generation == kOldestGeneration) return End(Track::kPauses, ended.scope);
  UnwrittenCollections& brief = unwritten_collections;
  if (brief.run != ended.run) brief = {.run = ended.run};
  const int64_t ns = abi::ReadClockNs(CLOCK_MONOTONIC) - ended.start_ns;
  if (brief.ns + ns < kBriefCollectionNs) {
    ++brief.count;
    brief.ns += ns;
    return;
  }
  const planetrace_arg args[] = {IntArg("generation", ended.generation),
                                 IntArg("brief_collections", brief.count),
                                 IntArg("brief_ns", brief.ns)};
  Emit(abi::RecordType::kInstant, Track::kPauses, CollectionName(), ended.start_ticks,
       {args, brief.count == 0 ? 1 : std::size(args)});
  brief = {.run = ended.run};
}

// As the interpreter would. A callback may change the list, or remove itself from it.
void CallJobsGcCallbacks(PyObject* args) {
  for (ssize_t i = 0; i < python.list_size(gc_lists.jobs); ++i) {
    PyObject* callback = python.list_item(gc_lists.jobs, i);
    python.incref(callback);
    PyObject* result = python.call(callback, args, nullptr);
    if (result == nullptr && python.layout.minor < 14) {
      python.write_unraisable(callback);
    } else if (result == nullptr) {
      python.format_unraisable("Exception ignored while calling GC callback %R", callback);
    }
    python.decref(result);
    python.decref(callback);
  }
}

// The interpreter owns a reference to the list that it points to, and the agent one to the other.
void PointInterpreterAt(PyObject* list) {
  *gc_lists.in_interpreter = list;
  gc_hook_state = list == gc_lists.agents ? GcHookState::kIn : GcHookState::kOut;
}

// callback(phase, info)
PyObject* OnCollection(PyObject* /*self*/, PyObject* args) {
  const bool is_start = TextIn(ArgumentAt(args, 0)) == "start";
  if (is_start) BeginCollection(ArgumentAt(args, 1));
  CallJobsGcCallbacks(args);
  if (!is_start) EndCollection();
  // The interpreter goes on at index 1 of whichever list it then points to, so with more callbacks
  // it would call some twice. The hook then stays, since that job pays for the dicts anyway.
  if (!is_start && !gc_hook_is_wanted && python.list_size(gc_lists.jobs) <= 1) {
    PointInterpreterAt(gc_lists.jobs);
  }
  python.incref(python.none);
  return python.none;
}

PyObject* (*real_exec_builtin)(PyObject* imp, PyObject* module);

// Each import of `gc` takes its `callbacks` from the interpreter, and must get the job's list.
PyObject* ExecBuiltinModule(PyObject* imp, PyObject* module) {
  PyObject* result = real_exec_builtin(imp, module);
  if (result == nullptr || gc_hook_state != GcHookState::kIn) return result;
  const Reference callbacks(python.attribute(module, "callbacks"));
  if (callbacks.get() == gc_lists.agents) python.set_attribute(module, "callbacks", gc_lists.jobs);
  python.clear_error();
  return result;
}

// In every version, the interpreter's state has gc.garbage and right after it gc.callbacks, within
// its first 8 KiB. Where exactly differs even between patch releases.
PyObject** FindInInterpreter(const PyObject* garbage, const PyObject* callbacks) {
  constexpr size_t kMostWords = (16 << 10) / sizeof(void*);
  auto** words = reinterpret_cast<PyObject**>(python.main_interpreter());
  for (size_t i = 1; i < kMostWords; ++i) {
    if (words[i - 1] == garbage && words[i] == callbacks) return words + i;
  }
  return nullptr;
}

// _gc_runtime_state::collecting comes before `garbage`, and from 3.15 on before a frame too.
bool IsCollecting() {
  return FieldAt<int>(gc_lists.in_interpreter - (python.layout.minor < 15 ? 2 : 3), 0) != 0;
}

// Returns a new reference, or null.
PyObject* NewAgentsGcList() {
  static PyMethodDef definition;
  definition = {"planetrace", reinterpret_cast<void*>(OnCollection), kMethodVarArgs, nullptr};
  const Reference function(python.new_builtin(&definition, nullptr, nullptr, nullptr));
  const Reference list(function ? python.build_value("[O]", function.get()) : nullptr);
  if (!list) return nullptr;
  // This keeps the two out of gc.get_objects().
  python.untrack(function.get());
  python.untrack(list.get());
  python.incref(list.get());
  return list.get();
}

}  // namespace

void FindGcCallbacks() {
  gc_lists = {};
  const bool was_imported = python.dict_item(python.modules(), "gc") != nullptr;
  const Reference module(python.import_module("gc"));
  const Reference garbage(module ? python.attribute(module.get(), "garbage") : nullptr);
  const Reference callbacks(module ? python.attribute(module.get(), "callbacks") : nullptr);
  // The job must not find a module in sys.modules that it never imported.
  if (!was_imported && python.delete_dict_item(python.modules(), "gc") != 0) python.clear_error();
  if (garbage && callbacks) {
    gc_lists = {FindInInterpreter(garbage.get(), callbacks.get()), callbacks.get(),
                NewAgentsGcList()};
  }
  const bool is_supported = gc_lists.in_interpreter != nullptr && gc_lists.agents != nullptr;
  gc_hook_state = is_supported ? GcHookState::kOut : GcHookState::kUnsupported;
}

void UpdateGcHook() {
  if (!gc_hook_is_wanted || gc_hook_state != GcHookState::kOut) return;
  // The GIL may have come from one of the job's callbacks, and the rest would then be skipped.
  if (IsCollecting()) return;
  WrapBuiltin(python.dict_item(python.modules(), "_imp"), "exec_builtin", kMethodOneArg,
              ExecBuiltinModule, real_exec_builtin);
  if (real_exec_builtin != nullptr) return PointInterpreterAt(gc_lists.agents);
  gc_hook_state = GcHookState::kUnsupported;
}

void SetGcHookWanted(bool wanted) { gc_hook_is_wanted = wanted; }

GcHookState GetGcHookState() { return gc_hook_state; }

}  // namespace planetrace::agent
