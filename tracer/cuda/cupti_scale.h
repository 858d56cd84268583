// Turns CUPTI's times into ticks, well enough to tell whose window a dropped record was in. The
// daemon converts the records that arrive, and does so more exactly.
//
// The scale is the line through the first and the last clock pair since CUPTI's clock last jumped.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

namespace planetrace::agent {

// Starts as all zeros. One thread at a time adds pairs, and any thread may convert.
class CuptiScale {
 public:
  void Clear() { pairs_ = 0; }
  void AddPair(uint64_t ticks, uint64_t cupti_ns);

  // Nothing if there are too few pairs to trust, or if the time lies before the first of them or
  // far beyond the last.
  std::optional<uint64_t> TicksOf(uint64_t cupti_ns) const;

 private:
  double TicksPerNs() const;
  bool IsOnTheLine(uint64_t ticks, uint64_t cupti_ns) const;

  std::atomic<uint32_t> version_;  // Odd while the rest is changing.
  std::atomic<uint64_t> pairs_;
  std::atomic<uint64_t> first_ticks_;
  std::atomic<uint64_t> first_ns_;
  std::atomic<uint64_t> last_ticks_;
  std::atomic<uint64_t> last_ns_;
};

}  // namespace planetrace::agent
