// Tells the daemon of the exception that ends a Python process, through the exit page.
//
// An audit hook would hear of it too, but slows every call of id() and sys._getframe(). So the
// agent stands in front of a few built-in functions that a failing job calls:
//
//   the exception is                  seen in
//   uncaught                          the default sys.excepthook, which most other hooks call
//   uncaught, under another hook      os._exit, os.kill, os.abort or the atexit functions; if the
//                                     process hangs before those, by a look at sys.last_value
//   caught by multiprocessing or      sys.exc_info or sys.exception, as it is printed, or earlier
//   torch.multiprocessing             in multiprocessing's clean-up
//   caught by the job, which exits    sys.exit or os._exit, with a code other than 0
#pragma once

#include <string_view>

#include "tracer/python/interpreter.h"

namespace planetrace::agent {

// These need the GIL.

// While the interpreter starts.
void WatchForFatalException();
void WrapFunctionsThatEndProcess(PyMethodDef* posix_methods);
// In the child of a fork.
void NoteInheritedException();
// When a module has run.
void HookMultiprocessingModule(std::string_view module, PyObject* globals);
// Reports the exception that the interpreter has given to sys.excepthook, if there is one.
void ReportUncaughtException();

// For the control thread. As a rule it only reads one word.
void PollForUncaughtException();

}  // namespace planetrace::agent
