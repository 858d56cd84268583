// What the numbered faults mean that NVIDIA's driver reports of a GPU.
#pragma once

#include <cstdint>

#include "absl/strings/string_view.h"

namespace planetrace {

struct XidMeaning {
  absl::string_view text;
  absl::string_view origin;  // A value of fault::kXidOrigin.
};

XidMeaning MeaningOfXid(uint32_t xid);

// False for one that a program's own fault or its end brings about on a sound GPU.
bool XidCastsDoubtOnGpu(uint32_t xid);

}  // namespace planetrace
