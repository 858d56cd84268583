// Hears of PyTorch's loaders, backward passes, optimizers and step markers, and of no operator.
//
// DataLoader and Optimizer.step run inside a record_function range, as a job's own markers do, and
// every backward pass goes through one method of autograd's engine. The agent stands in front of
// the C functions behind those three calls. The Python objects stay as they are, so torch.compile,
// pickling and tracebacks cannot tell.
//
// A RecordFunction callback would see the ranges too. But with one installed, every collective
// records a range and adds a callback to its future, and these hooks are in for the job's life.
#pragma once

#include "tracer/python/interpreter.h"

namespace planetrace::agent {

// With the GIL, once the module `torch` has been imported. Does nothing the second time.
void HookTorch(PyObject* torch);

// For any thread: whether the job has a PyTorch in which HookTorch did not find its functions.
bool TorchHooksFailed();

}  // namespace planetrace::agent
