#include "tracer/agent/lost_ends.h"

#include "tracer/agent/events.h"

namespace planetrace::agent {
namespace {

struct LostEnd {
  enum class State : uint8_t { kFree, kClaimed, kKept };

  std::atomic<State> state;
  abi::RecordType type;
  uint32_t generation;
  uint64_t id;
  uint64_t ticks;
};

constinit LostEnd lost_ends[kMaxLostEnds]{};
std::atomic<bool> any_end_is_kept;
std::atomic<uint32_t> overflowed_generation;  // 0 if no end has found the table full.

}  // namespace

void KeepLostEnd(abi::RecordType type, uint64_t id, uint32_t generation) {
  const uint64_t ticks = Ticks();
  for (LostEnd& end : lost_ends) {
    LostEnd::State seen = end.state;
    if (seen != LostEnd::State::kFree ||
        !end.state.compare_exchange_strong(seen, LostEnd::State::kClaimed)) {
      continue;
    }
    end.type = type;
    end.generation = generation;
    end.id = id;
    end.ticks = ticks;
    end.state = LostEnd::State::kKept;
    any_end_is_kept = true;
    return;
  }
  overflowed_generation = generation;
}

bool WriteLostEnds() {
  const uint32_t generation = active.generation;
  if (overflowed_generation.exchange(0) == generation && generation != 0) {
    ReportLastingLoss(Source::kScopes,
                      "some ranges are shown as open although they had ended, because too many "
                      "ended while the buffer was full: capture again once no other capture runs, "
                      "with a larger --buffer-size");
  }
  const bool gaps_are_written = WriteGapsOfIdleThreads();
  if (!any_end_is_kept.exchange(false)) return gaps_are_written;
  for (LostEnd& end : lost_ends) {
    if (end.state != LostEnd::State::kKept) continue;
    if (end.generation == generation && !EmitPast({.type = end.type, .ticks = end.ticks}, end.id)) {
      any_end_is_kept = true;
      return false;
    }
    end.state = LostEnd::State::kFree;
  }
  return gaps_are_written;
}

}  // namespace planetrace::agent
