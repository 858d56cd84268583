// Puts in the hooks for PyTorch and JAX, which then stay for the job's life. Both need the GIL.
#pragma once

#include <string_view>

#include "tracer/python/interpreter.h"

namespace planetrace::agent {

// For each module whose code has just run.
void HookFrameworkModule(std::string_view module, PyObject* globals);

// For an agent that was loaded into a running interpreter, and so has missed the imports.
void HookLoadedFrameworks();

}  // namespace planetrace::agent
