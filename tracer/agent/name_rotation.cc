#include "tracer/agent/name_rotation.h"

#include "tracer/agent/writer.h"

namespace planetrace::agent {

void NameRotation::Advance(Region& region, int64_t now_ms) {
  // A writer sets its flag and then reads the epoch, with no barrier between the two, since that
  // would cost as much as the event. So the flag of one that read the old epoch may still be in its
  // core's store buffer. That drains within microseconds, and at any context switch.
  constexpr int64_t kFlagsAreVisibleAfterMs = 10;
  const uint32_t period = region.PeriodOf(region.epoch());
  if (retired_periods_ != period) {
    if (now_ms - period_began_ms_ < kFlagsAreVisibleAfterMs || AnyWriterIsInEarlierEpoch()) return;
    region.header().names_retired = retired_periods_ = period;
    region.RingDoorbell();
  } else if (region.names().IsNearlyFull(period) && region.header().names_released == period) {
    region.names().BeginPeriod(period + 1);
    BeginNextEpoch(region);
    period_began_ms_ = now_ms;
  }
}

}  // namespace planetrace::agent
