#pragma once

#include <cstddef>

#include "absl/functional/function_ref.h"

namespace planetrace::report {

// Runs `count` tasks on up to `threads` threads, of which the caller's is one.
//
// `work` is called for several tasks at once. `finish` is called for each after its work, one call
// at a time and in the order of the tasks, so what it builds does not depend on timing. At most
// twice as many tasks as there are threads have begun and are not finished, which bounds the memory
// of the results that wait.
void RunInOrder(size_t count, size_t threads, absl::FunctionRef<void(size_t)> work,
                absl::FunctionRef<void(size_t)> finish);

}  // namespace planetrace::report
