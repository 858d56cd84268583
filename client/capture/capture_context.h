#pragma once

#include <algorithm>
#include <array>
#include <filesystem>

#include "client/async/event_loop.h"
#include "client/capture/cluster_clock.h"
#include "client/capture/cluster_plan.h"
#include "client/capture/schedule.h"

namespace planetrace {

// See HostCapture.
enum class HostStage { kPreparing, kPrepared, kRecording, kDone };

// The hosts keep these up to date, so that no tick has to look at them all.
struct HostCounts {
  size_t& At(HostStage stage) { return by_stage[static_cast<size_t>(stage)]; }

  std::array<size_t, 4> by_stage{};
  size_t started = 0;
  size_t with_processes = 0;  // Of those that have started.
};

// What the tasks of one capture share.
struct CaptureContext {
  const ClusterPlan plan;
  const v1::PrepareRequest prepare;  // The same request goes to every host.
  const std::filesystem::path folder;
  const size_t host_count;
  EventLoop& loop;
  ClusterClock clock{host_count};
  Schedule schedule;
  HostCounts counts;

  // For calls that will be repeated anyway, and must not hold up the next one.
  absl::Duration ShortTimeout() const { return std::max(plan.timeout / 2, absl::Seconds(1)); }
};

}  // namespace planetrace
