// Finds a server's slow calls in samples, which do not show where one call ends and the next
// begins.
//
// What they do show is a *stay*: samples in a row with one function, or one of its lines, on the
// stack. A long stay in a function that usually works could be many short calls. But one in a place
// where the thread is otherwise hardly ever found is a single call that took a rare way:
//
//   infer > generate       ## #  # ## #       # # ##  #
//   infer > load_adapter               #######
//
// The *handler* is the function above that place which comes and goes, mostly briefly. If the place
// has the share p of the handler's other time, chance makes a stay of k samples once in 1/p^k.
#pragma once

#include <optional>

#include "client/diagnose/explain/stack_traits.h"

namespace planetrace::report::explain {

struct SlowCalls {
  std::vector<std::string> stack;  // From the handler down to the slow place.
  int line = 0;                    // Of the function that a finding names, or 0.
  bool is_scopes = false;
  int64_t count = 0;
  double slow_ns = 0;     // The time in that place, in all of them.
  double handler_ns = 0;  // All of the handler's working time.
  int process = 0;        // These are of the longest.
  Interval longest;
  StackAndState longest_sample;
  // Only timed calls tell these.
  int64_t handler_calls = 0;
  double median_ns = 0;
  std::vector<std::pair<int, Interval>> times;  // Of each slow call, with its process.
};

std::optional<SlowCalls> FindSampledSlowCalls(StackTraits& traits, const Job& job);

}  // namespace planetrace::report::explain
