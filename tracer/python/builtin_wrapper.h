// Puts one of the agent's functions in front of one of the interpreter's built-in functions, by
// changing its definition. The job sees the same object as before, with the same name and no frame.
#pragma once

#include <string_view>

#include "tracer/python/interpreter.h"

namespace planetrace::agent {

// Does nothing if `real` is set already, or the function takes its arguments in another way.
template <typename Function>
void WrapDefinition(PyMethodDef& definition, int flags, Function* wrapper, Function*& real) {
  if (real != nullptr || definition.flags != flags) return;
  real = reinterpret_cast<Function*>(definition.function);
  __atomic_store_n(&definition.function, reinterpret_cast<void*>(wrapper), __ATOMIC_RELEASE);
}

// The same for a function in a module's table of them.
template <typename Function>
void WrapMethod(PyMethodDef* methods, std::string_view name, int flags, Function* wrapper,
                Function*& real) {
  for (PyMethodDef* method = methods; method->name != nullptr; ++method) {
    if (method->name == name) WrapDefinition(*method, flags, wrapper, real);
  }
}

// The same for a function of `module`, which may be null. Needs the GIL.
template <typename Function>
void WrapBuiltin(PyObject* module, const char* name, int flags, Function* wrapper,
                 Function*& real) {
  const Reference function(module == nullptr ? nullptr : python.attribute(module, name));
  if (!function || function.get()->type != python.builtin_type) return;
  const PyMethodDef* definition = reinterpret_cast<PyCFunctionObject*>(function.get())->definition;
  // Another tool may have put a function of its own under that name.
  if (std::string_view(definition->name) != name) return;
  WrapDefinition(*const_cast<PyMethodDef*>(definition), flags, wrapper, real);
}

}  // namespace planetrace::agent
