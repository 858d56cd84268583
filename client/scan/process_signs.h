// What one process shows of the faults that need no other rank to compare it with.
#pragma once

namespace planetrace::report {

struct ProcessSigns {};

}  // namespace planetrace::report
