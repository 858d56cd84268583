#include "client/scan/own_cost_note.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/units.h"
#include "proto/scan/own_cost.h"

namespace planetrace::report {
namespace {

constexpr double kStretchWorthANote = 0.02;
// A rank is named if it lost this many times as much as the one that lost least.
constexpr double kUnevenCost = 1.5;
constexpr size_t kMaxJobsWithCostNotes = 4;

// The means of one process's traced steps.
struct TracedStep {
  const ProcessProfile* process = nullptr;
  double ns = 0;
  double work_ns = 0;
  double own_ns = 0;
};

std::optional<TracedStep> MeanTracedStep(const ProcessProfile& process) {
  TracedStep sum{&process};
  double count = 0;
  const std::vector<Step> steps = StepsWithGaps(process);
  for (size_t i = process.first_step_is_start_up ? 1 : 0; i < steps.size(); ++i) {
    const Step& step = steps[i];
    if (step.start_ps < process.history_until_ps) continue;
    ++count;
    sum.ns += ToNs(step.ps());
    sum.work_ns += ToNs(step.work_ps());
    if (!process.own_cost.step_ps.empty()) sum.own_ns += ToNs(process.own_cost.step_ps[i]);
  }
  if (count == 0) return std::nullopt;
  return TracedStep{&process, sum.ns / count, sum.work_ns / count, sum.own_ns / count};
}

std::string FlagsOf(const Profile& profile, const Job& job) {
  bool has_calls = false;
  bool has_operators = false;
  for (const int i : job.processes) {
    has_calls = has_calls || profile.processes[i].own_cost.has_calls;
    has_operators = has_operators || profile.processes[i].own_cost.has_operators;
  }
  return !has_operators ? "--python" : has_calls ? "--python and --torch" : "--torch";
}

// Ranks wait for the one with the most work, so the steps grow by as much as the most work does.
std::optional<std::string> NoteOnStretch(const Profile& profile, const Job& job,
                                         const std::vector<TracedStep>& means) {
  const TracedStep* slowest = means.data();
  const TracedStep* dearest = means.data();
  double least_own_ns = means[0].own_ns;
  double untraced_work_ns = 0;
  for (const TracedStep& mean : means) {
    if (mean.work_ns > slowest->work_ns) slowest = &mean;
    if (mean.own_ns > dearest->own_ns) dearest = &mean;
    least_own_ns = std::min(least_own_ns, mean.own_ns);
    untraced_work_ns = std::max(untraced_work_ns, mean.work_ns - mean.own_ns);
  }
  const double stretch_ns = slowest->work_ns - untraced_work_ns;
  const double share = stretch_ns / (slowest->ns - stretch_ns);
  if (!(share >= kStretchWorthANote)) return std::nullopt;
  const bool is_uneven = dearest->own_ns > kUnevenCost * least_own_ns;
  return absl::StrFormat(
      "%s stretched the steps%s by about %s (%.0f%%)%s. That cost is taken out of the findings.",
      FlagsOf(profile, job), job.label.empty() ? "" : " of " + job.label,
      FormatNanoseconds(stretch_ns), 100 * share,
      is_uneven ? ", most on " + dearest->process->label : "");
}

std::optional<std::string> NoteWithoutSteps(const Profile& profile, const Job& job) {
  const auto own_ns = [](const ProcessProfile& process) {
    return ToNs(process.own_cost.driver_ps) + ToNs(process.own_cost.background_ps);
  };
  const ProcessProfile* dearest = &profile.processes[job.processes[0]];
  for (const int i : job.processes) {
    if (own_ns(profile.processes[i]) > own_ns(*dearest)) dearest = &profile.processes[i];
  }
  if (own_ns(*dearest) == 0) return std::nullopt;
  const double share = std::min(own_ns(*dearest) / ToNs(dearest->own_cost.traced.ps()), 1.0);
  if (!(share >= kStretchWorthANote)) return std::nullopt;
  return absl::StrFormat("%s cost %s about %.0f%% of its time, which the figures include.",
                         FlagsOf(profile, job), dearest->label, 100 * share);
}

}  // namespace

void NoteOwnCost(Profile& profile) {
  size_t noted = 0;
  for (const Job& job : profile.jobs) {
    const bool is_traced = std::any_of(job.processes.begin(), job.processes.end(), [&](int i) {
      return profile.processes[i].own_cost.traced.ps() > 0;
    });
    if (!is_traced || noted == kMaxJobsWithCostNotes) continue;
    std::vector<TracedStep> means;
    for (const int i : job.processes) {
      if (const auto mean = MeanTracedStep(profile.processes[i])) means.push_back(*mean);
    }
    std::optional<std::string> note =
        means.empty() ? NoteWithoutSteps(profile, job) : NoteOnStretch(profile, job, means);
    if (!note) continue;
    profile.notes.push_back(std::move(*note));
    ++noted;
  }
  if (std::any_of(profile.processes.begin(), profile.processes.end(), [](const auto& process) {
        return process.is_imported && process.own_cost.has_calls && !process.steps.empty();
      })) {
    profile.notes.emplace_back(
        "The profiler recorded Python calls, which slows Python code. Its profile does not show by "
        "how much, so the findings include that cost.");
  }
}

}  // namespace planetrace::report
