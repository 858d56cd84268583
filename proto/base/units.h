// Durations, sizes and counts as people type and read them.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace planetrace {

// "5s", "500 ms", "1.5 min", "1h30min". A bare number and "2M" are refused as unclear.
absl::StatusOr<absl::Duration> ParseDuration(absl::string_view text);

// "64MiB", "1.5 GB", "4096".
absl::StatusOr<uint64_t> ParseBytes(absl::string_view text);

std::string FormatNanoseconds(double nanoseconds);  // "12.3 ms"
std::string FormatBytes(uint64_t bytes);            // "1.5 MiB"
std::string FormatCount(uint64_t count);            // "1,234,567"
// "1 event", "2 events".
std::string Plural(uint64_t count, absl::string_view one, absl::string_view many = "");

}  // namespace planetrace
