// In every default capture: steps with their phases, garbage collections and compilations.
//
//   torch_hooks, jax_hooks,          loop.h            loop_event.h
//   compiler_hooks            -->    what is open -->  written while a run lasts
//   gc_hook                   ---------------------->
//
// The hooks in the frameworks are in from their import on, so the tracer has only to say when to
// write. The hook for collections is in only while the tracer runs.
#pragma once

#include "tracer/agent/tracers.h"

namespace planetrace::agent {

extern const Tracer kTrainingTracer;

}  // namespace planetrace::agent
