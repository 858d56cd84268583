#include "proto/scan/time_in_collectives.h"

namespace planetrace::report {
namespace {

std::vector<Interval> ExposedParts(const ProcessProfile& process) {
  std::vector<Interval> exposed;
  exposed.reserve(process.collectives.size());
  for (const Collective& item : process.collectives) {
    const int64_t from_ps = item.end_ps - ExposureOf(process, item).idle_ps;
    if (from_ps < item.end_ps) exposed.push_back({from_ps, item.end_ps});
  }
  return exposed;
}

}  // namespace

Exposure ExposureOf(const ProcessProfile& process, const Collective& event) {
  if (event.device != Collective::kOnHost) {
    for (const GpuUse& gpu : process.gpus) {
      if (const std::optional<Exposure> found = gpu.overlaps.Find(event.end_ps)) {
        return {event.end_ps, std::min(found->idle_ps, event.ps()), found->work_until_ps};
      }
    }
  }
  return {event.end_ps, event.ps()};
}

TimeInCollectives::TimeInCollectives(const ProcessProfile& process)
    : TimeInCollectives(ExposedParts(process)) {}

TimeInCollectives::TimeInCollectives(std::vector<Interval> exposed) {
  std::ranges::sort(exposed, {}, &Interval::start_ps);
  for (const Interval& item : exposed) {
    if (stretches_.empty() || item.start_ps > stretches_.back().end_ps) {
      stretches_.push_back(
          {item, stretches_.empty() ? 0 : stretches_.back().earlier_ps + stretches_.back().ps()});
    }
    stretches_.back().end_ps = std::max(stretches_.back().end_ps, item.end_ps);
  }
}

int64_t TimeInCollectives::Before(int64_t time_ps) const {
  const auto later =
      std::partition_point(stretches_.begin(), stretches_.end(),
                           [&](const Stretch& stretch) { return stretch.start_ps < time_ps; });
  if (later == stretches_.begin()) return 0;
  const Stretch& stretch = *(later - 1);
  return stretch.earlier_ps + stretch.OverlapPs(stretch.start_ps, time_ps);
}

}  // namespace planetrace::report
