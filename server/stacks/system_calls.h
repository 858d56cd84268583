#pragma once

#include "absl/strings/string_view.h"

namespace planetrace {

// The name of a system call of this architecture, such as "futex". Empty if there is none.
absl::string_view SystemCallName(int number);

}  // namespace planetrace
