// Keeps the agent from taking Ray's allocator away.
//
// Ray starts its servers with jemalloc in LD_PRELOAD, but only if that variable is unset, and the
// agent has set it. So while Ray decides, the variable is hidden if it names the agent alone. Then
// the agent is put behind the library that Ray has chosen.
//
// Ray's workers are not to have jemalloc, so Ray then has its raylet unset LD_PRELOAD, which would
// take the agent from them too. The raylet is told not to, and the agent in it takes out jemalloc.
#pragma once

#include "tracer/python/interpreter.h"

namespace planetrace::agent {

// Wrappers for start_ray_process and propagate_jemalloc_env_var. The first calls the second just
// after it has looked at LD_PRELOAD, and before it copies the environment.
PyObject* StartRayProcess(PyObject* original, PyObject* args, PyObject* keywords);
PyObject* ChooseRayAllocator(PyObject* original, PyObject* args, PyObject* keywords);

}  // namespace planetrace::agent
