#include "tracer/cuda/cupti_scale.h"

#include <sched.h>

namespace planetrace::agent {

double CuptiScale::TicksPerNs() const {
  return static_cast<double>(last_ticks_ - first_ticks_) /
         static_cast<double>(last_ns_ - first_ns_);
}

bool CuptiScale::IsOnTheLine(uint64_t ticks, uint64_t cupti_ns) const {
  constexpr double kToleranceNs = 500'000;
  if (pairs_ == 0 || cupti_ns <= last_ns_ || ticks <= last_ticks_) return false;
  if (pairs_ == 1) return true;
  const double error_ns = static_cast<double>(ticks - last_ticks_) / TicksPerNs() -
                          static_cast<double>(cupti_ns - last_ns_);
  return error_ns > -kToleranceNs && error_ns < kToleranceNs;
}

void CuptiScale::AddPair(uint64_t ticks, uint64_t cupti_ns) {
  const bool begins_a_line = !IsOnTheLine(ticks, cupti_ns);
  ++version_;
  if (begins_a_line) {
    pairs_ = 0;
    first_ticks_ = ticks;
    first_ns_ = cupti_ns;
  }
  ++pairs_;
  last_ticks_ = ticks;
  last_ns_ = cupti_ns;
  ++version_;
}

std::optional<uint64_t> CuptiScale::TicksOf(uint64_t cupti_ns) const {
  // A pair comes every 100 ms, so a later time than this means that the clock has jumped.
  constexpr uint64_t kFurthestAheadNs = 1'000'000'000;
  for (;; sched_yield()) {
    const uint32_t version = version_;
    const uint64_t first_ticks = first_ticks_;
    const uint64_t first_ns = first_ns_;
    // Any two pairs make a line. Only a third shows that the clock did not jump between them.
    const bool is_known =
        pairs_ >= 3 && cupti_ns >= first_ns && cupti_ns <= last_ns_ + kFurthestAheadNs;
    const double ticks_per_ns = is_known ? TicksPerNs() : 0;
    if (version % 2 != 0 || version != version_) continue;
    if (!is_known) return std::nullopt;
    return first_ticks +
           static_cast<uint64_t>(static_cast<double>(cupti_ns - first_ns) * ticks_per_ns);
  }
}

}  // namespace planetrace::agent
