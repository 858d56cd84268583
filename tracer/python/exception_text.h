// Puts a Python exception into words, much as the interpreter prints it.
//
// It runs none of the job's code and reads no source file. So a traceback has no source lines, and
// an exception whose class defines __str__ in Python is shown by its arguments.
#pragma once

#include "tracer/abi/exit_page.h"
#include "tracer/python/interpreter.h"

namespace planetrace::agent {

// A new reference, or null if it has none.
PyObject* TracebackOf(PyObject* exception);

// Fills in the page's `exception` and `traceback`. Needs the GIL, and no error may be set.
void WriteExceptionText(PyObject* exception, abi::ExitPage& page);

}  // namespace planetrace::agent
