#include "tracer/python/monitoring_hooks.h"

#include "tracer/python/builtin_wrapper.h"
#include "tracer/python/calls.h"

namespace planetrace::agent {
namespace {

// Python assigns the other ids to debuggers, coverage, profilers and optimizers.
constexpr int kUnassignedToolIds[] = {4, 3};
constexpr int kNoToolId = -1;
int tool_id = kNoToolId;
long id_wanted_by_job = kNoToolId;
long function_event_bits;
constexpr uint32_t kDeepestWithBuiltins = 1200;

// While calls are watched, `f(*args)` runs on the C stack, which holds only a few thousand.
void StopWatchingCalls() {
  const Reference done(python.call_method(python.sys_attribute("monitoring"), "set_events", "il",
                                          tool_id, function_event_bits));
  LastingRemark(Source::kPython,
                "calls of built-in functions are left out from where a stack grew %u frames deep",
                kDeepestWithBuiltins);
}

// Each gets the code, an offset in it, and for a call, what is called. None is immortal.

PyObject* OnStart(PyObject* /*self*/, PyObject* const* args, size_t /*count*/, PyObject* /*keys*/) {
  OnFunctionEntry(args[0]);
  return python.none;
}

PyObject* OnEnd(PyObject* /*self*/, PyObject* const* args, size_t /*count*/, PyObject* /*keys*/) {
  OnFunctionExit(args[0]);
  return python.none;
}

PyObject* OnCall(PyObject* /*self*/, PyObject* const* args, size_t /*count*/, PyObject* /*keys*/) {
  const PyObject* callee = args[2];
  if (const PythonThread* thread = this_python_thread;
      thread != nullptr && thread->open > kDeepestWithBuiltins &&
      (IsUpToDate(thread) || IsInSameGreenlet(thread))) [[unlikely]] {
    StopWatchingCalls();
    return python.none;
  }
  if (callee->type == python.function_type) return python.none;
  if (callee->type == python.bound_method_type) {
    callee = FieldAt<const PyObject*>(callee, kBoundMethodFunctionAt);
  }
  if (callee->type == python.builtin_type || callee->type == python.builtin_method_type) {
    OnBuiltinEntry(*reinterpret_cast<const PyCFunctionObject*>(callee)->definition);
  } else if (callee->type == python.descriptor_type) {
    OnBuiltinEntry(*FieldAt<const PyMethodDef*>(callee, kDescriptorDefinitionAt));
  }
  return python.none;
}

PyObject* OnCallEnd(PyObject* /*self*/, PyObject* const* /*args*/, size_t /*count*/,
                    PyObject* /*keys*/) {
  OnBuiltinExit();
  return python.none;
}

struct MonitoredEvent {
  const char* name;
  decltype(PyCFunctionObject::vectorcall) hook;
};
constexpr MonitoredEvent kMonitoredEvents[] = {
    {"PY_START", OnStart}, {"PY_RESUME", OnStart},  {"PY_THROW", OnStart},
    {"PY_RETURN", OnEnd},  {"PY_YIELD", OnEnd},     {"PY_UNWIND", OnEnd},
    {"CALL", OnCall},      {"C_RETURN", OnCallEnd}, {"C_RAISE", OnCallEnd},
};

PyObject* DoNothing(PyObject* /*self*/, PyObject* const* /*args*/, ssize_t /*count*/) {
  return python.none;
}

// The usual way into a built-in costs more than our hook, and can raise RecursionError.
PyObject* NewHook(const MonitoredEvent& event) {
  static PyMethodDef definition;
  definition = {"planetrace", reinterpret_cast<void*>(DoNothing), kMethodFastCall, nullptr};
  PyObject* hook = python.new_builtin(&definition, nullptr, nullptr, nullptr);
  if (hook != nullptr) reinterpret_cast<PyCFunctionObject*>(hook)->vectorcall = event.hook;
  return hook;
}

// Returns the event's bit, or 0 on failure.
long RegisterHook(PyObject* monitoring, const MonitoredEvent& event, PyObject* hook) {
  const Reference events(python.attribute(monitoring, "events"));
  const Reference bit(events ? python.attribute(events.get(), event.name) : nullptr);
  const bool registered = bit && hook != nullptr &&
                          Reference(python.call_method(monitoring, "register_callback", "iOO",
                                                       tool_id, bit.get(), hook));
  return registered ? python.as_long(bit.get()) : 0;
}

PyObject* (*real_use_tool_id)(PyObject*, PyObject* const*, ssize_t);

// A job that asks for the id that we hold would get a ValueError, so we move to the other one.
PyObject* WrappedUseToolId(PyObject* module, PyObject* const* args, ssize_t count) {
  if (tool_id != kNoToolId && count == 2) {
    id_wanted_by_job = python.as_long(args[0]);
    python.clear_error();
    if (id_wanted_by_job == tool_id) {
      RemoveMonitoringHooks();
      AddMonitoringHooks();
    }
    id_wanted_by_job = kNoToolId;
  }
  return real_use_tool_id(module, args, count);
}

bool TakeToolId(PyObject* monitoring) {
  WrapBuiltin(monitoring, "use_tool_id", kMethodFastCall, WrappedUseToolId, real_use_tool_id);
  for (const int id : kUnassignedToolIds) {
    if (id != id_wanted_by_job &&
        Reference(python.call_method(monitoring, "use_tool_id", "is", id, "planetrace"))) {
      tool_id = id;
      return true;
    }
  }
  return false;
}

}  // namespace

bool AddMonitoringHooks() {
  PyObject* monitoring = python.sys_attribute("monitoring");
  if (monitoring == nullptr || !TakeToolId(monitoring)) {
    ReportLastingLoss(
        Source::kPython,
        "no Python calls, because other tools hold sys.monitoring's ids 3 and 4: free one");
    return false;
  }
  long bits = 0;
  bool registered = true;
  for (const MonitoredEvent& event : kMonitoredEvents) {
    const long bit = RegisterHook(monitoring, event, Reference(NewHook(event)).get());
    registered = registered && bit > 0;
    bits |= bit;
    if (event.hook == OnStart || event.hook == OnEnd) function_event_bits |= bit;
  }
  if (registered && Reference(python.call_method(monitoring, "set_events", "il", tool_id, bits))) {
    return true;
  }
  RemoveMonitoringHooks();
  ReportLastingLoss(
      Source::kPython,
      "no Python calls, because sys.monitoring refused the hooks: see the job's audit hooks");
  return false;
}

void RemoveMonitoringHooks() {
  PyObject* monitoring = python.sys_attribute("monitoring");
  if (monitoring == nullptr || tool_id == kNoToolId) return;
  const Reference silenced(python.call_method(monitoring, "set_events", "ii", tool_id, 0));
  for (const MonitoredEvent& event : kMonitoredEvents) RegisterHook(monitoring, event, python.none);
  const Reference freed(python.call_method(monitoring, "free_tool_id", "i", tool_id));
  tool_id = kNoToolId;
}

}  // namespace planetrace::agent
