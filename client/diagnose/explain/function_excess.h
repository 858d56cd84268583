// Finds the function in which samples show more work than is usual.
//
// Work is running, or being blocked on anything but other ranks. A wait for a core is no work, but
// it comes with running: a function gets the share of its own waits that its extra running has of
// all its running. For example, on a crowded machine, in seconds:
//
//               running        usual   waits for a core   is charged
//   augment           2            0                  3   2 + 3 * 2/2 = 5
//   forward           4            4                  6   0
#pragma once

#include <optional>
#include <string>

#include "client/diagnose/explain/time_spent.h"

namespace planetrace::report::explain {

struct FunctionExcess {
  NameId function = kNoName;
  Difference times;  // With its callees.
  double charged_ns = 0;
  // Everything else is slower too, or the excess is spread over the whole loop. The function then
  // says nothing about the cause.
  bool is_like_the_rest = false;

  State state = State::kRunning;  // The one with most of the excess.
  int line = 0;                   // Likewise, or 0 if no line has most of it.
  StackId stack = kNoStack;       // Likewise.
  std::string system_call;        // The one that it is blocked in longest, if any.
  std::string thread;             // Empty for the threads that drive the job.
  // The native functions below it with a good part of the excess, the largest first.
  std::vector<std::string> native;

  // The waits for a core that it is charged with.
  double core_ns() const { return charged_ns - times.work_excess_ns(); }
};

// The innermost function that holds most of the excess, preferring the job's own. There is none if
// the excess is within the samples' noise.
std::optional<FunctionExcess> FindFunctionExcess(StackTraits& traits, const Contrast& contrast);

}  // namespace planetrace::report::explain
