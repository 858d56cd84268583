#pragma once

#include <cstdint>

#include "absl/strings/string_view.h"

namespace planetrace::analysis {

enum class DeviceWorkKind : uint8_t { kCompute, kCommunication, kCopy };

// Goes by the name of a kernel or copy, mangled or not.
//
// Only the function's own name and its namespaces count, since the types of its arguments say
// nothing of what it does. A matrix product that also communicates is compute.
DeviceWorkKind KindOfDeviceEvent(absl::string_view name);

}  // namespace planetrace::analysis
