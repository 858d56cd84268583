// Tells a job's optimizers apart. Their ranges name only their classes.
#pragma once

#include <string_view>

#include "tracer/training/pacer.h"

namespace planetrace::agent {

// With the GIL, as the range named "Optimizer.step#CLASS.step" begins. Where the Python object
// cannot be found, optimizers of one class share an id.
CalleeId IdentifyOptimizer(std::string_view range_name);

}  // namespace planetrace::agent
