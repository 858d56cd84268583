// The times of a JSON trace, which are decimal microseconds from any origin.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/numeric/int128.h"
#include "absl/strings/string_view.h"

namespace planetrace {

inline constexpr int64_t kMaxTraceSpanNs = int64_t{5} * 86400 * 1'000'000'000;
inline constexpr int64_t kMaxTraceSpanPs = kMaxTraceSpanNs * 1000;

// Exact to the picosecond, also with an exponent. None if `text` is no number, or lies past 2096.
std::optional<absl::int128> ParsePicoseconds(absl::string_view text);

// Sorts times into eras: clusters that are days apart. A trace should have one, but an event that
// was never timed or is damaged falls into another, and may well come first. So which era is the
// real one is known only at the end: it is the one with the most events.
class TraceEras {
 public:
  // The era of the time 0 alone, which is what CUPTI gives to a kernel that it could not time.
  static constexpr int kZero = 0;

  struct Era {
    int64_t origin_ns = 0;
    uint64_t events = 0;
    int64_t latest_ps = 0;  // From the origin.
  };

  // None if there are too many eras.
  std::optional<int> Add(absl::int128 start_ps, int64_t duration_ps);

  // The era with the most events. It is kZero only if there is no other.
  int Largest() const;
  const Era& operator[](int era) const { return eras_[era]; }

 private:
  std::vector<Era> eras_ = std::vector<Era>(1);
};

}  // namespace planetrace
