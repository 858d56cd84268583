#pragma once

#include <algorithm>
#include <filesystem>

#include "client/async/event_loop.h"
#include "client/capture/cluster_clock.h"
#include "client/capture/cluster_plan.h"
#include "client/capture/schedule.h"

namespace planetrace {

// What the tasks of one capture share.
struct CaptureContext {
  const ClusterPlan plan;
  const v1::PrepareRequest prepare;  // The same request goes to every host.
  const std::filesystem::path folder;
  const size_t host_count;
  EventLoop& loop;
  ClusterClock clock{host_count};
  Schedule schedule;

  // For calls that will be repeated anyway, and must not hold up the next one.
  absl::Duration ShortTimeout() const { return std::max(plan.timeout / 2, absl::Seconds(1)); }
};

}  // namespace planetrace
