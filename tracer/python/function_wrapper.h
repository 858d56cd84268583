// Puts one of the agent's functions in the place of a Python function of one of the job's
// libraries. A wrapper adds no frame, so tracebacks and the stack levels of warnings stay the same.
// All of it needs the GIL.
#pragma once

#include <string_view>

#include "tracer/python/interpreter.h"

namespace planetrace::agent {

struct WatchedFunction {
  std::string_view module;
  const char* owning_class;  // Null for a function of the module itself.
  const char* name;
  PyObject* (*wrapper)(PyObject* original, PyObject* args, PyObject* keywords);
  PyMethodDef definition;
};

// `globals` are those of its module. Does nothing if that lacks the function, or it is wrapped.
void WrapWatchedFunction(PyObject* globals, WatchedFunction& watched);

using AfterCall = void(PyObject* args, PyObject* result);

// A wrapper that runs `kAfter` if the call returns.
template <AfterCall kAfter>
PyObject* CallThen(PyObject* original, PyObject* args, PyObject* keywords) {
  PyObject* result = python.call(original, args, keywords);
  if (result != nullptr) kAfter(args, result);
  return result;
}

// These two clear any exception, so they are not for use after a call that has failed.

// Null if there is no such argument.
PyObject* ArgumentAt(PyObject* args, ssize_t index);
// Empty unless `object` is a str. The text ends in a NUL, and lives as long as the object.
std::string_view TextIn(PyObject* object);

// A new reference, for a Reference to take. Null if `object` is null or lacks the attribute.
inline PyObject* AttributeOrNull(PyObject* object, const char* name) {
  return object == nullptr ? nullptr : python.attribute(object, name);
}

// Such as "numpy.int64", or for a class that Python code has defined just "Model".
inline std::string_view TypeNameOf(const PyObject* object) {
  constexpr int kNameAt = 24;  // PyTypeObject::tp_name
  return FieldAt<const char*>(object->type, kNameAt);
}

}  // namespace planetrace::agent
