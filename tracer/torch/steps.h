// Finds a training loop's iterations from its calls of Optimizer.step.
//
// One optimizer is the pacer: a step runs from the end of one of its calls to the end of the next,
// whatever other optimizers do in between. The first optimizer that is seen is the pacer. Another
// takes over if it runs twice within one step, since the pacer then does not run in every
// iteration. With `|` for the start of a step:
//
//   two optimizers, or a GAN          A| B A| B A| B
//   B in every second iteration       A| A| B A| A| B
//   the same, first seen at a B       B| A A| B A| A|     The first step is marked as cut.
#pragma once

#include <cstdint>
#include <string_view>

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// The same for every call of one optimizer, and never 0.
using OptimizerId = uint64_t;

// Looks up what IdentifyOptimizer needs. It may wait for the loader, so no thread of the job calls
// it.
void PrepareToFindSteps();

// Call it on the job's thread, as the range named "Optimizer.step#CLASS.step" begins. Where the
// Python object cannot be found, optimizers of one class share an id.
OptimizerId IdentifyOptimizer(std::string_view range_name);

// Call it on the same thread once that range has ended, unless it lay inside another like it.
void OnOptimizerStepped(OptimizerId optimizer);

// Makes the calling thread find its steps anew, from number 0.
void ForgetSteps();

}  // namespace planetrace::agent

#pragma GCC visibility pop
