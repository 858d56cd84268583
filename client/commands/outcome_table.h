#pragma once

#include "proto/session.pb.h"

namespace planetrace {

// What a capture got: a row for each host and process, or with many hosts one for each status.
void PrintOutcomes(const v1::Manifest& manifest);

}  // namespace planetrace
