#pragma once

#include <cstring>

#include "absl/strings/string_view.h"

namespace planetrace {

// Copies a plain struct from the front of `bytes`, which need not be aligned, and moves past it.
// False if `bytes` is too short, as a job's record may be.
template <typename Part>
bool TakePart(absl::string_view& bytes, Part& part) {
  if (bytes.size() < sizeof part) return false;
  memcpy(&part, bytes.data(), sizeof part);
  bytes.remove_prefix(sizeof part);
  return true;
}

}  // namespace planetrace
