// Mends a job's faults one after another in its replay.
//
// One fault can hide another, or look like another. So each is looked for in a job from which those
// before it are gone, and counts only if it costs that job something. Its speedup is still what
// mending it alone would give the job as it is.
#pragma once

#include "absl/functional/function_ref.h"
#include "client/diagnose/findings.h"
#include "client/replay/job_graph.h"

namespace planetrace::report {

// No smaller gain is worth a finding.
inline constexpr double kMinGain = 1.05;

class Mending {
 public:
  struct Trial {
    Times times;         // With this fault mended, and those before it.
    double gain = 1;     // Over the job with only those before it mended.
    double speedup = 1;  // Of this alone.
  };

  // It starts from the measured times, less what planetrace's own tracers cost.
  Mending(const Profile& profile, const Job& job, const JobGraph& graph);

  // Only the steps from the index `from` on count.
  Trial Try(absl::FunctionRef<void(Times&)> mend, int from = 0) const;
  void Keep(Trial trial) { times_ = std::move(trial.times); }

  const Profile& profile() const { return profile_; }
  const Job& job() const { return job_; }
  const JobGraph& graph() const { return graph_; }
  const Times& times() const { return times_; }
  // How long the median step takes, with nothing mended.
  double usual_step_ns() const { return usual_step_ns_; }

  double OwnCostNs(const RankStep& step) const;
  analysis::StepParts PartsOf(const RankStep& step) const;
  // How much of a pause of the host can have cost the step anything: a GPU may work on through it.
  double ExposedNs(const RankStep& step, int64_t pause_ps) const;
  std::vector<int> ProcessesOf(std::span<const int> lanes) const;
  // One with nobody at fault. Its summary is `what`, with the job's label if it has one.
  Finding FindingOnJob(const char* kind, const std::string& what) const;

 private:
  const Profile& profile_;
  const Job& job_;
  const JobGraph& graph_;
  Times unmended_;
  Times times_;
  double usual_step_ns_ = 0;
};

// Sets its `speedup`, and the `cost` that follows from that.
void SetSpeedup(double speedup, Finding& finding);

}  // namespace planetrace::report
