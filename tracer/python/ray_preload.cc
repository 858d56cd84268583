#include "tracer/python/ray_preload.h"

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "tracer/python/function_wrapper.h"

namespace planetrace::agent {
namespace {

constexpr char kPreload[] = "LD_PRELOAD";
// What LD_PRELOAD is to be for the children of the process that is started with this.
constexpr char kChildrensPreload[] = "PLANETRACE_CHILDRENS_PRELOAD";

// Ray's variables for whether workers keep LD_PRELOAD. Older releases have the second.
struct WorkersSwitch {
  const char* variable;
  std::string_view drops;
  const char* keeps;
};
constexpr WorkersSwitch kWorkersSwitches[] = {{"RAY_LD_PRELOAD_ON_WORKERS", "0", "1"},
                                              {"RAY_LD_PRELOAD", "1", "0"}};

PyObject* hidden_preload;  // Null unless it is hidden now. The GIL guards it.

// It takes the new reference, or the null of a call that has failed.
void SetItem(PyObject* dict, const char* key, PyObject* value) {
  const Reference owned(value);
  if (owned && python.set_dict_item(dict, key, value) != 0) python.clear_error();
}

// The result is a new reference. It may raise.
template <typename... Arg>
PyObject* CallOsEnviron(const char* method, const char* format, Arg... args) {
  const Reference os(python.import_module("os"));
  const Reference variables(os ? python.attribute(os.get(), "environ") : nullptr);
  return variables ? python.call_method(variables.get(), method, format, args...) : nullptr;
}

void HidePreloadIfOnlyAgent() {
  const Reference preload(CallOsEnviron("get", "s", kPreload));
  const std::string_view text = TextIn(preload.get());
  if (!text.ends_with("/libplanetrace.so") || text.find_first_of(": ") != text.npos) return;
  hidden_preload = CallOsEnviron("pop", "s", kPreload);
  python.clear_error();
}

// Returns what was hidden, as a new reference, or null.
PyObject* ShowPreloadAgain() {
  PyObject* const preload = std::exchange(hidden_preload, nullptr);
  if (preload == nullptr) return nullptr;
  const Reference none(CallOsEnviron("__setitem__", "sO", kPreload, preload));
  return preload;
}

// The loader has read LD_PRELOAD by now, and the program has no other thread yet.
__attribute__((constructor)) void SetChildrensPreload() {
  const char* const preload = secure_getenv(kChildrensPreload);
  if (preload == nullptr) return;
  setenv(kPreload, preload, /*replace=*/1);
  unsetenv(kChildrensPreload);
}

}  // namespace

PyObject* StartRayProcess(PyObject* original, PyObject* args, PyObject* keywords) {
  // Only the releases that bring a jemalloc of their own look at the variable.
  const Reference globals(python.attribute(original, "__globals__"));
  if (hidden_preload == nullptr && globals && python.dict_item(globals.get(), "JEMALLOC_SO") &&
      python.dict_item(globals.get(), "propagate_jemalloc_env_var")) {
    HidePreloadIfOnlyAgent();
  }
  PyObject* const result = python.call(original, args, keywords);
  if (hidden_preload == nullptr) return result;
  PyObject* exception[3] = {};
  python.fetch_error(&exception[0], &exception[1], &exception[2]);
  python.decref(ShowPreloadAgain());
  python.restore_error(exception[0], exception[1], exception[2]);
  return result;
}

PyObject* ChooseRayAllocator(PyObject* original, PyObject* args, PyObject* keywords) {
  const Reference agent(ShowPreloadAgain());
  PyObject* const variables = python.call(original, args, keywords);
  if (variables == nullptr || !agent) return variables;
  const std::string_view allocator = TextIn(python.dict_item(variables, kPreload));
  if (allocator.empty()) return variables;
  const char* const agent_path = TextIn(agent.get()).data();
  char both[2 * PATH_MAX];
  snprintf(both, sizeof both, "%s:%s", allocator.data(), agent_path);
  SetItem(variables, kPreload, python.build_value("s", both));
  for (const WorkersSwitch& one : kWorkersSwitches) {
    if (TextIn(python.dict_item(variables, one.variable)) != one.drops) continue;
    SetItem(variables, one.variable, python.build_value("s", one.keeps));
    SetItem(variables, kChildrensPreload, python.build_value("s", agent_path));
  }
  return variables;
}

}  // namespace planetrace::agent
