#include "tracer/nccl/missing_ends.h"

#include <atomic>

#include "tracer/agent/notes.h"
#include "tracer/agent/writer.h"
#include "tracer/cuda/cuda_tracer.h"

namespace planetrace::agent {
namespace {

// When the latest such collective was recorded, or 0 if it has been explained.
std::atomic<uint64_t> endless_with_cupti_ticks;
std::atomic<uint64_t> endless_without_cupti_ticks;

void RemarkOnEnds(std::atomic<uint64_t>& latest_ticks, uint32_t with_options) {
  Audience audience(Source::kNccl);
  audience.with_options = with_options;
  audience.opened_before_ticks = latest_ticks.exchange(0);
  if (audience.opened_before_ticks == 0) return;
  Remark(audience,
         "collectives have no duration, and without CUPTI no kernel shows when they ended: start "
         "the job with --nccl-ends, which takes NCCL 2.28 or later");
}

}  // namespace

// CUPTI is looked at now, since it may have detached by the time of the capture's last note.
void OnCollectiveWithoutEnd() {
  (CuptiIsAttached() ? endless_with_cupti_ticks : endless_without_cupti_ticks)
      .store(Ticks(), std::memory_order_relaxed);
}

void ExplainMissingEnds(uint32_t no_cupti_option) {
  RemarkOnEnds(endless_with_cupti_ticks, no_cupti_option);
  RemarkOnEnds(endless_without_cupti_ticks, /*with_options=*/0);
}

}  // namespace planetrace::agent
