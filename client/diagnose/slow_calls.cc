#include "client/diagnose/slow_calls.h"

namespace planetrace::report {

std::vector<Finding> FindingsOnSlowCalls(const Profile&, const Job&) { return {}; }

}  // namespace planetrace::report
