// Rewrites a cut or damaged XSpace as a sound one, with all that can still be read.
//
// A plane stores its names after its events, so a cut often leaves events with times but no names.
// They are kept, under names such as "(lost name 7)".
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "proto/base/file.h"

namespace planetrace {

struct XSpaceSalvage {
  uint64_t dropped = 0;  // Damaged events. How many followed a cut is not known.
  uint64_t lost_names = 0;
};

absl::StatusOr<XSpaceSalvage> SalvageXSpace(const File& damaged, File& sound);

}  // namespace planetrace
