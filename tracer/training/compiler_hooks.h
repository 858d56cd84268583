// Wrappers, as for a WatchedFunction, that hear of compilations by torch.compile and JAX. They are
// around the compilers' own functions, which run only when something is compiled and are never
// traced themselves.
#pragma once

#include "tracer/python/interpreter.h"

namespace planetrace::agent {

// Dynamo's _compile(code, globals, locals, ...), which compiles one frame with its backend.
PyObject* CompileTorchFrame(PyObject* original, PyObject* args, PyObject* keywords);
// Inductor's compile_fx_backward, which runs later, in the first backward pass that needs it.
PyObject* CompileTorchBackward(PyObject* original, PyObject* args, PyObject* keywords);
// For the return of the function in which Dynamo lists the guards that have failed.
void AfterTorchFindsReasons(PyObject* args, PyObject* reasons);

// __enter__ and __exit__ of the context in which JAX times each stage of a compilation.
PyObject* BeginJaxStage(PyObject* original, PyObject* args, PyObject* keywords);
PyObject* EndJaxStage(PyObject* original, PyObject* args, PyObject* keywords);

}  // namespace planetrace::agent
