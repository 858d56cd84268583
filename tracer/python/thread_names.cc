#include "tracer/python/thread_names.h"

#include <utility>

#include "tracer/agent/events.h"
#include "tracer/agent/names.h"
#include "tracer/agent/system.h"
#include "tracer/python/builtin_wrapper.h"

namespace planetrace::agent {
namespace {

// Calls `visit(id, name)` for each thread in one of threading's dicts. `id_key` names the attribute
// that gives the id.
template <typename Visitor>
void ForEachPythonThread(const char* dict_name, const char* id_key, Visitor visit) {
  PyObject* threading = python.dict_item(python.modules(), "threading");
  const Reference threads(threading == nullptr ? nullptr : python.attribute(threading, dict_name));
  PyObject* thread = nullptr;
  for (ssize_t at = 0; threads && python.next_dict_item(threads.get(), &at, nullptr, &thread);) {
    python.incref(thread);
    const Reference kept(thread);
    const Reference name(python.attribute(thread, "_name"));
    const Reference id(python.attribute(thread, id_key));
    const long number = id ? python.as_long(id.get()) : 0;
    const char* text = name && number > 0 ? python.as_utf8(name.get()) : nullptr;
    python.clear_error();
    // The main thread's name is the process's.
    if (text != nullptr && strcmp(text, "MainThread") != 0) visit(number, text);
  }
}

void WriteThreadName(long thread_id, std::string_view name) {
  Emit(abi::RecordType::kThreadName, Track::kScopes, Name::Copied(name), thread_id, {}, 1);
}

PyObject* (*real_get_native_id)(PyObject*, PyObject*);
__thread bool has_asked_for_native_id __attribute__((tls_model("initial-exec")));

// A new thread calls this first thing, while threading still has it among those that are starting.
PyObject* WrappedGetNativeId(PyObject* module, PyObject* unused) {
  if (!std::exchange(has_asked_for_native_id, true)) {
    ForEachPythonThread("_limbo", "_ident", [](long ident, std::string_view name) {
      if (static_cast<pthread_t>(ident) != pthread_self()) return;
      // Only so many names are kept, and threading's default ones must not push out the job's.
      if (name.starts_with("Thread-")) return WriteThreadName(ThreadId(), name);
      NameThread(ThreadId(), name);
    });
  }
  return real_get_native_id(module, unused);
}

}  // namespace

void WatchThreadStarts() {
  WrapBuiltin(python.dict_item(python.modules(), "_thread"), "get_native_id", kMethodNoArgs,
              WrappedGetNativeId, real_get_native_id);
}

void WritePythonThreadNames() { ForEachPythonThread("_active", "_native_id", WriteThreadName); }

}  // namespace planetrace::agent
