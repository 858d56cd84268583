// Wrappers, as for a WatchedFunction, that hear of a JAX loop's steps.
#pragma once

#include "tracer/python/interpreter.h"

namespace planetrace::agent {

// StepTraceAnnotation.__init__(self, name, step_num=...), where JAX too begins the step, and
// __exit__(self, ...).
PyObject* BeginJaxStep(PyObject* original, PyObject* args, PyObject* keywords);
PyObject* EndJaxStep(PyObject* original, PyObject* args, PyObject* keywords);

// For the return of _cpp_pjit, which makes each jitted function. The job's own are then watched,
// and those of JAX, which include nearly all of jax.numpy, are left alone.
void AfterJaxMakesJit(PyObject* args, PyObject* function);

}  // namespace planetrace::agent
