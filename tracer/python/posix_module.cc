#include "tracer/python/posix_module.h"

#include <cstdio>
#include <string_view>

#include "tracer/agent/identity.h"
#include "tracer/agent/system.h"
#include "tracer/agent/threads.h"
#include "tracer/python/attachment.h"
#include "tracer/python/builtin_wrapper.h"
#include "tracer/python/fatal_exception.h"
#include "tracer/python/thread_names.h"
#include "tracer/python/watched_modules.h"
#include "tracer/training/gc_hook.h"

namespace planetrace::agent {
namespace {

using ForkFunction = PyObject*(PyObject* module, PyObject* unused);
using PutenvFunction = PyObject*(PyObject* module, PyObject* const* args, ssize_t count);

PyObject* (*real_create_posix)();
ForkFunction* real_fork;
ForkFunction* real_forkpty;
PutenvFunction* real_putenv;
PyObject* (*real_unsetenv)(PyObject* module, PyObject* name);

// From 3.12 on, a fork warns if the kernel counts more than one thread. While this lives, that one
// warning is ignored, if all the other threads are the agent's.
class ForkWarningFilter {
 public:
  explicit ForkWarningFilter(const char* function) {
    if (python.layout.minor < 12 || CountJobThreads() != 1) return;
    PyObject* warnings = python.dict_item(python.modules(), "warnings");
    if (warnings == nullptr) warnings = python.dict_item(python.modules(), "_warnings");
    if (warnings == nullptr) return;
    char text[160];
    snprintf(text, sizeof text,
             "This process (pid=%d) is multi-threaded, use of %s() may lead to deadlocks in the "
             "child.",
             getpid(), function);
    filters_ = python.attribute(warnings, "filters");
    if (filters_ != nullptr && filters_->type == python.list_type) {
      filter_ =
          python.build_value("ssOOi", "ignore", text, *python.deprecation_warning, python.none, 0);
    }
    if (filter_ != nullptr) python.insert_in_list(filters_, 0, filter_);
    python.clear_error();
  }
  ForkWarningFilter(const ForkWarningFilter&) = delete;
  ForkWarningFilter& operator=(const ForkWarningFilter&) = delete;
  ~ForkWarningFilter() {
    for (ssize_t i = filter_ == nullptr ? 0 : python.list_size(filters_); i-- > 0;) {
      if (python.list_item(filters_, i) != filter_) continue;
      python.set_list_slice(filters_, i, i + 1, nullptr);
    }
    python.decref(filter_);
    python.decref(filters_);
  }

 private:
  PyObject* filters_ = nullptr;
  PyObject* filter_ = nullptr;
};

PyObject* ForkThrough(ForkFunction* fork, const char* name, PyObject* module) {
  const pid_t parent = getpid();
  const bool is_main_thread = ThreadId() == static_cast<uint32_t>(parent);
  BeforePythonForks();
  PyObject* result = nullptr;
  {
    const ForkWarningFilter filter(name);
    result = fork(module, nullptr);
  }
  if (getpid() == parent) {
    AfterPythonForksInParent();
  } else if (result != nullptr) {
    if (!is_main_thread) KeepThreadStateAfterThisThread();
    NoteInheritedException();
    StartAgentHoldingGil();
  }
  return result;
}

PyObject* WrappedFork(PyObject* module, PyObject* /*unused*/) {
  return ForkThrough(real_fork, "fork", module);
}

PyObject* WrappedForkpty(PyObject* module, PyObject* /*unused*/) {
  return ForkThrough(real_forkpty, "forkpty", module);
}

// With the GIL, no other Python thread can be changing the environment.
PyObject* WrappedPutenv(PyObject* module, PyObject* const* args, ssize_t count) {
  PyObject* result = real_putenv(module, args, count);
  ReadIdentityFromEnvironment();
  if (result != nullptr) JoinCaptureIfRankIsNew();
  return result;
}

PyObject* WrappedUnsetenv(PyObject* module, PyObject* name) {
  PyObject* result = real_unsetenv(module, name);
  ReadIdentityFromEnvironment();
  return result;
}

// Returns the module's definition, which is static.
PyObject* WrapPosixFunctions() {
  PyObject* definition = real_create_posix();
  if (definition == nullptr || definition->type != python.module_definition_type) return definition;
  auto* methods = FieldAt<PyMethodDef*>(definition, kModuleMethodsAt);
  WrapMethod(methods, "fork", kMethodNoArgs, WrappedFork, real_fork);
  WrapMethod(methods, "forkpty", kMethodNoArgs, WrappedForkpty, real_forkpty);
  WrapMethod(methods, "putenv", kMethodFastCall, WrappedPutenv, real_putenv);
  WrapMethod(methods, "unsetenv", kMethodOneArg, WrappedUnsetenv, real_unsetenv);
  WrapFunctionsThatEndProcess(methods);
  return definition;
}

PyObject* CreatePosix() {
  // Otherwise this is a subinterpreter, or a reload.
  if (python.is_initialized() == 0) {
    WatchModules();
    WatchForFatalException();
    WatchThreadStarts();
    FindGcCallbacks();
    OnInterpreterStart();
  }
  return WrapPosixFunctions();
}

}  // namespace

bool WrapPosixModule() {
  for (PyInittab* module = *python.inittab; module->name != nullptr; ++module) {
    if (strcmp(module->name, "posix") != 0) continue;
    real_create_posix = module->create;
    // CUDA or NVTX may load the agent into a job that has long been running.
    if (python.is_initialized() != 0) {
      WrapPosixFunctions();
      return false;
    }
    module->create = CreatePosix;
    return true;
  }
  return false;
}

}  // namespace planetrace::agent
