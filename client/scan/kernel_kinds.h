#pragma once

#include "absl/strings/string_view.h"
#include "client/scan/tree.h"

namespace planetrace::report {

// kCompute, kCommunication or kCopy, by the name of a kernel or copy, mangled or not.
//
// Only the function's own name and its namespaces count, since the types of its arguments say
// nothing of what it does. A matrix product that also communicates is compute.
Kind KindOfDeviceEvent(absl::string_view name);

}  // namespace planetrace::report
