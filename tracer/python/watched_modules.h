// Hears of a few rare calls in the job's libraries, at no cost to any other call.
//
//   torch.distributed, jax.distributed   the framework's own rank, and where its ranks meet
//   torch.distributed                    each process group that it makes
//   ctypes                               a lookup in libc of one of agent/single_thread_calls.h
//   multiprocessing                      an exception that ends a child: see fatal_exception.h
//   jax.profiler                         its start, before which a capture must give up CUPTI
//   ray                                  the start of its servers: see ray_preload.h
//   torch, jax                           steps and compilations: see training/framework_hooks.h
//
// importlib runs each module's code through the built-in `exec`. The agent stands in front of that,
// and when one of these modules has run, wraps a function of it. A wrapper adds no frame, and
// passes on arguments, results and exceptions unchanged.
#pragma once

namespace planetrace::agent {

// With the GIL. It misses the modules that the interpreter has imported already.
void WatchModules();

}  // namespace planetrace::agent
