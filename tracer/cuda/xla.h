// What the CUDA tracer must know of XLA, whose profiler also feeds JAX's profile-guided latency
// estimation (PGLE). PGLE profiles the first runs of each program, and raises an exception in the
// training step if CUPTI is taken.
#pragma once

#include <cstdint>

namespace planetrace::agent {

inline constexpr char kPgleComesFirst[] =
    "the job uses JAX's profile-guided scheduling (PGLE), which fails if another tool holds CUPTI. "
    "Run it without PGLE, or with a JAX that can share CUPTI 13.3 and driver 610 or later";

// From the environment, so only on a thread of the job.
void ReadXlaSettings();

bool XlaIsLoaded();
// Whether XLA's profiler asks for CUPTI's scoped API where there is one.
bool XlaUsesScopedCupti();

// JAX's Python can turn PGLE on at any time. This has the job's main thread look, before it runs
// its next line, and give up CUPTI if it must. It waits for the answer until `deadline_ms`.
void CheckForPgle(int64_t deadline_ms);
bool JobUsesPgle();

// For a thread of the job that is about to start jax.profiler.
void MakeWayForXlaProfiler();

void ResetXlaAfterFork();

}  // namespace planetrace::agent
