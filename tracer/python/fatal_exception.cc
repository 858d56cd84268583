#include "tracer/python/fatal_exception.h"

#include "tracer/agent/exit_page.h"
#include "tracer/agent/keeper.h"
#include "tracer/agent/system.h"
#include "tracer/agent/threads.h"
#include "tracer/python/attachment.h"
#include "tracer/python/builtin_wrapper.h"
#include "tracer/python/exception_text.h"
#include "tracer/python/function_wrapper.h"

namespace planetrace::agent {
namespace {

using abi::ExceptionState;

// Functions that catch whatever their process raises, only to print it and exit.
struct LastHandler {
  std::string_view module;
  const char* owning_class;  // Null for a function of the module itself.
  const char* name;
  PyObject* code;  // Once the module has run.
};
constinit LastHandler last_handlers[] = {
    {"multiprocessing.process", "BaseProcess", "_bootstrap", nullptr},
    {"torch.multiprocessing.spawn", nullptr, "_wrap", nullptr},
};

// It is never released, so the control thread may read its size without the GIL.
std::atomic<PyObject*> sys_dict;
std::atomic<ssize_t> seen_sys_dict_size;

// What the parent was handling when it forked this process, which is no failure of the child's.
PyObject* inherited_exception;

ssize_t SizeOfDict(const PyObject* dict) {
  const char* const size = reinterpret_cast<const char*>(dict) + kDictSizeAt;
  return __atomic_load_n(reinterpret_cast<const ssize_t*>(size), __ATOMIC_RELAXED);
}

bool IsOnMainThread() { return ThreadId() == static_cast<uint32_t>(getpid()); }

bool IsFailure(PyObject* exception) {
  return exception != nullptr && python.is_subtype(exception->type, *python.base_exception) != 0 &&
         python.is_subtype(exception->type, *python.system_exit) == 0;
}

// The first exception that is certain to end the process stays.
void PublishException(PyObject* exception, ExceptionState state, int exit_code = 0) {
  const KeepErrno keep_errno;
  abi::ExitPage* const page = OwnExitPage();
  if (page == nullptr || page->exception_state == ExceptionState::kUncaught) return;
  page->exception_state = ExceptionState::kNone;
  if (!IsFailure(exception)) return;
  page->exception_wall_ns = abi::ReadClockNs(CLOCK_REALTIME);
  page->exception_exit_code = static_cast<uint8_t>(exit_code);
  WriteExceptionText(exception, *page);
  page->exception_state = state;
}

// A new reference to what the thread's innermost `except` or `finally` is handling, or null.
PyObject* HandledException() {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  python.handled_exception(&type, &value, &traceback);
  python.decref(type);
  python.decref(traceback);
  if (value != python.none) return value;
  python.decref(value);
  return nullptr;
}

// A traceback begins at the outermost frame that the exception has reached.
void ReportIfInLastHandler() {
  if (last_handlers[0].code == nullptr) return;
  const Reference exception(HandledException());
  const Reference traceback(IsFailure(exception.get()) ? TracebackOf(exception.get()) : nullptr);
  if (!traceback) return;
  const Reference code(python.frame_code(FieldAt<PyObject*>(traceback.get(), kTracebackFrameAt)));
  for (const LastHandler& handler : last_handlers) {
    if (handler.code != code.get() || !IsOnMainThread()) continue;
    PublishException(exception.get(), ExceptionState::kUncaught);
  }
}

// `status` is the argument of sys.exit or os._exit, or null.
void ReportIfExitingOverException(PyObject* status) {
  if (!IsOnMainThread()) return;
  long code = 0;
  if (status != nullptr && status != python.none) {
    const bool is_number = python.is_subtype(status->type, python.int_type) != 0;
    code = is_number ? python.as_long(status) : 1;  // Anything else is printed.
    python.clear_error();
  }
  const Reference handled(code == 0 ? nullptr : HandledException());
  PyObject* const exception = handled.get() == inherited_exception ? nullptr : handled.get();
  // multiprocessing catches a child's SystemExit, and then exits once more with the same code.
  const abi::ExitPage* const page = OwnExitPage();
  if (!IsFailure(exception) && page != nullptr && code != 0 &&
      page->exception_exit_code == static_cast<uint8_t>(code)) {
    return;
  }
  PublishException(exception, ExceptionState::kAwaitsExit, static_cast<int>(code));
}

// At a prompt, and in a program that embeds Python, an uncaught exception ends nothing.
bool SurvivesUncaughtException() {
  PyObject* const flags = python.sys_attribute("flags");
  PyObject* const arguments = python.sys_attribute("orig_argv");
  if (flags == nullptr || arguments == nullptr || arguments->type != python.list_type) return true;
  const Reference inspects(python.attribute(flags, "inspect"));
  return python.sys_attribute("ps1") != nullptr || python.list_size(arguments) == 0 || !inspects ||
         python.as_long(inspects.get()) != 0;
}

// Debuggers, test runners and extensions that call PyErr_Print put exceptions that they have caught
// into sys.last_value too.
bool HasLeftOutermostFrame(PyObject* exception) {
  const Reference traceback(TracebackOf(exception));
  // Only a SyntaxError has that attribute, and one in the script itself has no traceback.
  if (!traceback)
    return static_cast<bool>(Reference(python.attribute(exception, "print_file_and_line")));
  PyObject* const frame = FieldAt<PyObject*>(traceback.get(), kTracebackFrameAt);
  if (Reference(python.attribute(frame, "f_back")).get() != python.none) return false;
  // A callback on a native thread has no caller either.
  const Reference code(python.frame_code(frame));
  const Reference name(python.attribute(code.get(), "co_name"));
  const char* const text = name ? python.as_utf8(name.get()) : nullptr;
  python.clear_error();
  return text != nullptr &&
         (strcmp(text, "<module>") == 0 || strcmp(text, "_run_module_as_main") == 0);
}

using FastFunction = PyObject*(PyObject* module, PyObject* const* args, ssize_t count);
using KeywordFunction = PyObject*(PyObject* module, PyObject* const* args, ssize_t count,
                                  PyObject* keywords);
using PlainFunction = PyObject*(PyObject* module, PyObject* unused);

FastFunction* real_excepthook;
FastFunction* real_sys_exit;
FastFunction* real_kill;
FastFunction* real_killpg;
FastFunction* real_execv;
KeywordFunction* real_execve;
KeywordFunction* real_os_exit;
PlainFunction* real_abort;
PlainFunction* real_exc_info;
PlainFunction* real_sys_exception;

// Each of these passes on whatever arguments `kReal` takes.
template <auto& kReal, void (*kBefore)(), typename... Args>
PyObject* CallAfter(Args... args) {
  kBefore();
  return kReal(args...);
}

template <auto& kReal, typename... Rest>
PyObject* CallExit(PyObject* module, PyObject* const* args, ssize_t count, Rest... rest) {
  ReportUncaughtException();
  ReportIfExitingOverException(count == 0 ? nullptr : args[0]);
  return kReal(module, args, count, rest...);
}

// A daemon that cannot see the process could not tell exec from a kill.
template <auto& kReal, typename... Args>
PyObject* CallExec(Args... args) {
  AnnounceLivingOn(true);
  PyObject* const result = kReal(args...);
  AnnounceLivingOn(false);
  return result;
}

// Before 3.13, this waits for the process's children and queues before the exception is printed.
PyObject* BeforeMultiprocessingCleansUp(PyObject* original, PyObject* args, PyObject* keywords) {
  ReportIfInLastHandler();
  return python.call(original, args, keywords);
}

constinit WatchedFunction multiprocessing_clean_up = {
    "multiprocessing.util", nullptr, "_exit_function", BeforeMultiprocessingCleansUp};

}  // namespace

void WatchForFatalException() {
  PyObject* const sys = python.dict_item(python.modules(), "sys");
  if (sys == nullptr) return;
  sys_dict = python.attribute(sys, "__dict__");
  python.clear_error();
  seen_sys_dict_size = 0;
  WrapBuiltin<FastFunction>(sys, "excepthook", kMethodFastCall,
                            CallAfter<real_excepthook, ReportUncaughtException>, real_excepthook);
  WrapBuiltin<FastFunction>(sys, "exit", kMethodFastCall, CallExit<real_sys_exit>, real_sys_exit);
  WrapBuiltin<PlainFunction>(sys, "exc_info", kMethodNoArgs,
                             CallAfter<real_exc_info, ReportIfInLastHandler>, real_exc_info);
  WrapBuiltin<PlainFunction>(sys, "exception", kMethodNoArgs,
                             CallAfter<real_sys_exception, ReportIfInLastHandler>,
                             real_sys_exception);
}

void WrapFunctionsThatEndProcess(PyMethodDef* posix_methods) {
  constexpr int kWithKeywords = kMethodFastCall | kMethodKeywords;
  WrapMethod<KeywordFunction>(posix_methods, "_exit", kWithKeywords, CallExit<real_os_exit>,
                              real_os_exit);
  WrapMethod<FastFunction>(posix_methods, "kill", kMethodFastCall,
                           CallAfter<real_kill, ReportUncaughtException>, real_kill);
  WrapMethod<FastFunction>(posix_methods, "killpg", kMethodFastCall,
                           CallAfter<real_killpg, ReportUncaughtException>, real_killpg);
  WrapMethod<PlainFunction>(posix_methods, "abort", kMethodNoArgs,
                            CallAfter<real_abort, ReportUncaughtException>, real_abort);
  WrapMethod<FastFunction>(posix_methods, "execv", kMethodFastCall, CallExec<real_execv>,
                           real_execv);
  WrapMethod<KeywordFunction>(posix_methods, "execve", kWithKeywords, CallExec<real_execve>,
                              real_execve);
}

void NoteInheritedException() { inherited_exception = HandledException(); }

void HookMultiprocessingModule(std::string_view module, PyObject* globals) {
  if (module == multiprocessing_clean_up.module) {
    WrapWatchedFunction(globals, multiprocessing_clean_up);
  }
  for (LastHandler& handler : last_handlers) {
    if (handler.module != module) continue;
    PyObject* const owner = handler.owning_class != nullptr
                                ? python.dict_item(globals, handler.owning_class)
                                : python.dict_item(python.modules(), handler.module.data());
    const Reference function(owner == nullptr ? nullptr : python.attribute(owner, handler.name));
    if (function) handler.code = python.attribute(function.get(), "__code__");
    python.clear_error();
  }
}

void ReportUncaughtException() {
  PyObject* const exception = python.sys_attribute("last_value");
  if (IsFailure(exception) && !SurvivesUncaughtException() && HasLeftOutermostFrame(exception)) {
    PublishException(exception, ExceptionState::kUncaught);
  }
}

// The interpreter adds last_type, last_value and last_traceback to sys before it calls the hook.
// Little else adds as much to that module at once.
void PollForUncaughtException() {
  constexpr ssize_t kEntriesAdded = 3;
  const PyObject* const dict = sys_dict;
  if (dict == nullptr || python.is_initialized() == 0) return;
  const ssize_t size = SizeOfDict(dict);
  const ssize_t before = seen_sys_dict_size.exchange(size);
  if (before == 0 || size < before + kEntriesAdded) return;
  RunOnKeeper(
      [] { StartThread([](void* /*unused*/) { RunWithGil(ReportUncaughtException); }, nullptr); });
}

}  // namespace planetrace::agent
