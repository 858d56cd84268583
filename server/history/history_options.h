#pragma once

#include <cstdint>

#include "absl/time/time.h"

namespace planetrace {

struct HistoryOptions {
  bool is_on() const { return length > absl::ZeroDuration(); }

  absl::Duration length;
  uint64_t max_bytes = 256 << 20;
  bool has_counters = true;  // Their threads run in real time, so a simulation leaves them out.
};

}  // namespace planetrace
