// Kernels, copies and CUDA calls, through CUPTI's activity API. It attaches only once the driver
// has called InitializeInjection: in a process without CUDA, CUPTI refuses or hangs.
//
//   cupti_library.h      finds and loads CUPTI
//   subscription.h       takes a place among its clients; linked_clients.h and xla.h watch for the
//                        job's own profilers, which come first
//   cupti_session.h      enables, flushes and disables the kinds of activity
//   activity_buffers.h   the memory that CUPTI fills
//   activity_decoder.h   from CUPTI's records to those of abi/gpu_records.h
//   cupti_scale.h        whose window a dropped record was in
#pragma once

#include "tracer/agent/tracers.h"

namespace planetrace::agent {

extern const Tracer kCudaTracer;

bool CuptiIsAttached();

// For a thread of the job that is about to use CUPTI itself. The running captures lose their GPU
// events from here on, and give `reason`, which must outlive the call.
void GiveUpCupti(const char* reason);

}  // namespace planetrace::agent
