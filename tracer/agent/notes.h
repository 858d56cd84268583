// How a tracer tells the user something, in printf's format. A loss makes the capture partial, and
// says what is missing and the cure. A remark does not. All of it is safe in a signal handler.
//
//   ReportLoss(Source::kPython, "a thread's calls are missing, since ...");
#pragma once

#include "tracer/agent/accounts.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// For what has just happened. A capture that begins later is not told.
__attribute__((format(printf, 2, 3))) void ReportLoss(Audience audience, const char* format, ...);
__attribute__((format(printf, 2, 3))) void Remark(Audience audience, const char* format, ...);

// For what stays so until the tracer stops, such as a library that it could not attach to. Each
// capture that joins the tracer meanwhile is told too.
__attribute__((format(printf, 2, 3))) void ReportLastingLoss(Audience audience, const char* format,
                                                             ...);
__attribute__((format(printf, 2, 3))) void LastingRemark(Audience audience, const char* format,
                                                         ...);

}  // namespace planetrace::agent

#pragma GCC visibility pop
