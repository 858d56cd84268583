#include "tracer/python/watched_modules.h"

#include <climits>

#include "tracer/agent/identity.h"
#include "tracer/agent/single_thread_calls.h"
#include "tracer/cuda/xla.h"
#include "tracer/distributed/python_groups.h"
#include "tracer/python/attachment.h"
#include "tracer/python/builtin_wrapper.h"
#include "tracer/python/fatal_exception.h"
#include "tracer/python/function_wrapper.h"
#include "tracer/python/ray_preload.h"
#include "tracer/training/framework_hooks.h"

namespace planetrace::agent {
namespace {

// -1 unless `object` is a number that can be a rank.
int RankIn(const Reference& object) {
  const long number = object ? python.as_long(object.get()) : -1;
  python.clear_error();
  return number < 0 || number > INT_MAX ? -1 : static_cast<int>(number);
}

// _rendezvous_helper(url, ...)
void AfterTorchRendezvous(PyObject* args, PyObject* /*result*/) {
  SetRendezvous(TextIn(ArgumentAt(args, 0)));
}

// _update_default_pg(group). It gets None when the group is destroyed, and the rank then stays.
void AfterTorchDefaultGroup(PyObject* args, PyObject* /*result*/) {
  PyObject* group = ArgumentAt(args, 0);
  if (group == nullptr || group == python.none) return;
  const int rank = RankIn(Reference(python.call_method(group, "rank", nullptr)));
  const int size = RankIn(Reference(python.call_method(group, "size", nullptr)));
  if (rank >= 0 && rank < size) SetFrameworkRank(rank, size);
  JoinCaptureIfRankIsNew();
}

// State.initialize(self, ...)
void AfterJaxInitialize(PyObject* args, PyObject* /*result*/) {
  PyObject* state = ArgumentAt(args, 0);
  if (state == nullptr) return;
  const Reference address(python.attribute(state, "coordinator_address"));
  const int rank = RankIn(Reference(python.attribute(state, "process_id")));
  const int size = RankIn(Reference(python.attribute(state, "num_processes")));
  if (rank < 0 || rank >= size) return;
  SetRendezvous(TextIn(address.get()));
  SetFrameworkRank(rank, size);
  JoinCaptureIfRankIsNew();
}

// CDLL.__getitem__(self, name). The result's buffer is the function's address.
void AfterCtypesLookup(PyObject* args, PyObject* result) {
  const std::string_view name = TextIn(ArgumentAt(args, 1));
  if (name.empty()) return;
  PyBuffer buffer{};
  if (python.get_buffer(result, &buffer, kBufferWritable) != 0) return python.clear_error();
  if (buffer.size == sizeof(void*)) {
    void*& function = *static_cast<void**>(buffer.data);
    function = SingleThreadWrapperOf(name.data(), function);
  }
  python.release_buffer(&buffer);
}

// clear_metadata(), the first thing that start_trace calls.
void AfterJaxProfilerBegins(PyObject* /*args*/, PyObject* /*result*/) { MakeWayForXlaProfiler(); }

constinit WatchedFunction watched_functions[] = {
    {"torch.distributed.rendezvous", nullptr, "_rendezvous_helper", CallThen<AfterTorchRendezvous>},
    {"torch.distributed.distributed_c10d", nullptr, "_update_default_pg",
     CallThen<AfterTorchDefaultGroup>},
    {"torch.distributed.distributed_c10d", nullptr, "_is_barrier_after_init",
     CallThen<AfterTorchGroupIsMade>},
    {"torch.distributed.distributed_c10d", nullptr, "_register_pg_in_world",
     CallThen<AfterTorchGroupIsMade>},
    {"jax._src.distributed", "State", "initialize", CallThen<AfterJaxInitialize>},
    {"jax._src.profiler", nullptr, "clear_metadata", CallThen<AfterJaxProfilerBegins>},
    {"ray._private.services", nullptr, "start_ray_process", StartRayProcess},
    {"ray._private.services", nullptr, "propagate_jemalloc_env_var", ChooseRayAllocator},
    {"ctypes", "CDLL", "__getitem__", CallThen<AfterCtypesLookup>},
};

// exec(code, globals)
PyObject* AfterExec(PyObject* result, PyObject* const* args, ssize_t count) {
  if (result == nullptr || count != 2 || args[0]->type != python.code_type) return result;
  const std::string_view module = TextIn(python.dict_item(args[1], "__name__"));
  for (WatchedFunction& watched : watched_functions) {
    if (watched.module == module) WrapWatchedFunction(args[1], watched);
  }
  // The `ray` command, which a scheduler runs as one task on each node.
  if (module == "ray.scripts.scripts") DisownLaunch();
  HookFrameworkModule(module, args[1]);
  HookMultiprocessingModule(module, args[1]);
  return result;
}

// It takes keywords from 3.11 on.
PyObject* (*real_exec_310)(PyObject*, PyObject* const*, ssize_t);
PyObject* (*real_exec)(PyObject*, PyObject* const*, ssize_t, PyObject*);

PyObject* WrappedExec310(PyObject* module, PyObject* const* args, ssize_t count) {
  return AfterExec(real_exec_310(module, args, count), args, count);
}

PyObject* WrappedExec(PyObject* module, PyObject* const* args, ssize_t count, PyObject* keywords) {
  return AfterExec(real_exec(module, args, count, keywords), args, count);
}

}  // namespace

void WatchModules() {
  PyObject* builtins = python.dict_item(python.modules(), "builtins");
  WrapBuiltin(builtins, "exec", kMethodFastCall, WrappedExec310, real_exec_310);
  WrapBuiltin(builtins, "exec", kMethodFastCall | kMethodKeywords, WrappedExec, real_exec);
}

}  // namespace planetrace::agent
