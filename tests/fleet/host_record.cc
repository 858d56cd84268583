#include "tests/fleet/host_record.h"

#include "proto/base/status.h"
#include "proto/xplane/sample.h"
#include "proto/xplane/vocabulary.h"
#include "server/convert/slice.h"
#include "server/history/progress_tracker.h"
#include "tests/bench/scoreboard/simulator/endings.h"

namespace planetrace::fleet {
namespace {

// A daemon closes its chunks twice a second. That many small ones would be most of the fleet's
// work.
constexpr int64_t kFlushNs = 2000 * kNsPerMs;
constexpr int64_t kOneSampleNs = 11 * kNsPerMs;

simulator::Window WindowOf(const Scenario& scenario, int64_t start_ns, int64_t stop_ns,
                           double drift) {
  simulator::Window window{.start_ns = start_ns,
                           .stop_ns = stop_ns,
                           .drift = drift,
                           .history_until_ns = scenario.present_ns,
                           .flush_ns = kFlushNs};
  window.host_start_ns = kPresentNs - window.OnHost(scenario.present_ns);
  return window;
}

class ProcessRecorder {
 public:
  ProcessRecorder(const Scenario& scenario, int rank, double drift)
      : scenario_(scenario), rank_(rank), drift_(drift), tracker_(simulator::PidOf(rank)) {}

  absl::StatusOr<ProcessRecord> Record() && {
    const simulator::Plan& plan = scenario_.plan;
    const simulator::Job& job = scenario_.job;
    v1::Process& process = record_.process = DescribeRank(plan, rank_);
    process.set_id(process.local_rank() + 1);
    process.set_uid(geteuid());
    simulator::Window window =
        WindowOf(scenario_, scenario_.history_start_ns, scenario_.end_ns, drift_);
    EndIfDead(plan, job, window, process);
    const auto sort = [this](const Chunk& chunk) { status_.Update(Sort(chunk)); };
    RecordEvents(plan, job, rank_, window, sort);
    RecordSamples(plan, job, rank_, window, sort);
    if (!process.has_exit()) {
      RecordSamples(
          plan, job, rank_,
          WindowOf(scenario_, scenario_.present_ns, scenario_.present_ns + kOneSampleNs, drift_),
          [this](const Chunk& chunk) { status_.Update(Store(chunk, record_.stacks)); });
    }
    RETURN_IF_ERROR(status_);

    record_.progress = tracker_.Describe(kPresentNs);
    record_.progress.set_process_id(process.id());
    record_.progress.set_since_ns(window.host_start_ns);
    record_.progress.set_ended_ns(process.exit().time_ns());
    const simulator::Rank& rank = job.ranks[rank_];
    for (const simulator::Span& step : rank.steps) {
      const int64_t end_ns = rank.operations[step.last].end_ns;
      if (end_ns < scenario_.present_ns || end_ns > window.stop_ns) continue;
      record_.step_ends_ns.push_back(window.host_start_ns + window.OnHost(end_ns));
    }
    return std::move(record_);
  }

 private:
  absl::Status Store(const Chunk& chunk, std::vector<StoredFrame>& frames) const {
    ASSIGN_OR_RETURN(frames.emplace_back(), StoredFrame::Of(chunk, record_.process.id()));
    return absl::OkStatus();
  }

  absl::Status Sort(const Chunk& chunk) {
    // All its rows end on the same side of the present.
    const Run& run = chunk.runs.front();
    if (run.line.timestamp_ns + run.rows.front().end_ps() / 1000 < kPresentNs) {
      tracker_.Add(chunk);
      return Store(chunk, record_.past);
    }
    RETURN_IF_ERROR(Store(chunk, record_.future));
    if (record_.future.back().header().start_ns() >= kPresentNs - 1) return absl::OkStatus();
    const Chunk open = Slice{{}, {0, kPresentNs - 1}}.CopyFrom(chunk);
    tracker_.SetOpenEvents(open);
    return Store(open, record_.open);
  }

  const Scenario& scenario_;
  const int rank_;
  const double drift_;
  ProgressTracker tracker_;
  ProcessRecord record_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<HostRecord> RecordHost(const Scenario& scenario, int index, double drift) {
  HostRecord host{.history_ns = scenario.present_ns - scenario.history_start_ns,
                  .future_ns = scenario.end_ns - scenario.present_ns};
  for (int i = 0; i < simulator::kRanksPerHost; ++i) {
    const int rank = index * simulator::kRanksPerHost + i;
    ASSIGN_OR_RETURN(host.processes.emplace_back(),
                     ProcessRecorder(scenario, rank, drift).Record());
  }
  return host;
}

void ShiftExit(v1::Process& process, int64_t shift_ns) {
  if (!process.has_exit()) return;
  v1::Exit& exit = *process.mutable_exit();
  exit.set_time_ns(exit.time_ns() + shift_ns);
  if (exit.exception_time_ns() != 0) {
    exit.set_exception_time_ns(exit.exception_time_ns() + shift_ns);
  }
}

}  // namespace planetrace::fleet
