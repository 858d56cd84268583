// What the page draws beside its findings.
#pragma once

#include <vector>

#include "client/diagnose/findings.h"

namespace planetrace::report {

struct Pictures {};

inline Pictures MakePictures(const Profile& /*profile*/, const std::vector<Finding>& /*findings*/) {
  return {};
}

}  // namespace planetrace::report
