#include "server/daemon/job_metrics.h"

#include <map>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace planetrace {
namespace {

using JobProgress = std::vector<const v1::Progress*>;

std::string LabelText(absl::string_view name, absl::string_view value) {
  return absl::StrCat(name, "=\"",
                      absl::StrReplaceAll(value, {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\n"}}),
                      "\"");
}

// By their labels. Prometheus keeps the label `job` for itself.
std::map<std::string, JobProgress> JobsWithSteps(const v1::ListProcessesResponse& listing) {
  std::map<uint32_t, const v1::Process*> processes;
  for (const v1::Process& process : listing.host().processes()) processes[process.id()] = &process;
  std::map<std::string, JobProgress> jobs;
  for (const v1::Progress& progress : listing.history().progress()) {
    const v1::Process& process = *processes.at(progress.process_id());
    if (progress.ended_ns() != 0 || !progress.has_last_step()) continue;
    jobs[absl::StrCat(LabelText("job_name", process.job()), ",",
                      LabelText("uid", absl::StrCat(process.uid())))]
        .push_back(&progress);
  }
  return jobs;
}

int64_t Greatest(const JobProgress& job, absl::FunctionRef<int64_t(const v1::Progress&)> value) {
  int64_t greatest = INT64_MIN;
  for (const v1::Progress* progress : job) greatest = std::max(greatest, value(*progress));
  return greatest;
}

double Seconds(int64_t ns) { return static_cast<double>(ns) / 1e9; }

std::string GaugeHeading(absl::string_view name, absl::string_view help) {
  return absl::StrCat("# HELP planetrace_job_", name, " ", help, "\n# TYPE planetrace_job_", name,
                      " gauge\n");
}

}  // namespace

std::string JobMetricsText(const v1::ListProcessesResponse& listing) {
  const std::map<std::string, JobProgress> jobs = JobsWithSteps(listing);
  std::string text;
  const auto add_sample = [&](absl::string_view name, absl::string_view labels, double value) {
    absl::StrAppendFormat(&text, "planetrace_job_%s{%s} %.15g\n", name, labels, value);
  };
  const auto add = [&](absl::string_view name, absl::string_view help,
                       absl::FunctionRef<double(const JobProgress&)> value) {
    text += GaugeHeading(name, help);
    for (const auto& [labels, job] : jobs) add_sample(name, labels, value(job));
  };
  if (jobs.empty()) return text;

  add("ranks", "Its processes on this host that make steps.",
      [](const JobProgress& job) { return job.size(); });
  add("step", "The number of the latest step that one of them has finished.", [](const auto& job) {
    return Greatest(job, [](const auto& one) { return one.last_step().number(); });
  });
  add("step_seconds", "How long that step took the slowest of them.", [](const auto& job) {
    return Seconds(Greatest(job, [](const auto& one) { return one.last_step().duration_ns(); }));
  });
  add("usual_step_seconds", "The median of its latest steps, or 0 at its start.",
      [](const auto& job) {
        return Seconds(Greatest(job, std::mem_fn(&v1::Progress::usual_step_ns)));
      });
  add("longest_step_seconds", "Its longest step of the last day, such as one with a checkpoint.",
      [](const auto& job) {
        return Seconds(Greatest(job, std::mem_fn(&v1::Progress::longest_step_ns)));
      });
  add("progress_age_seconds", "The time since a step, phase, collective or compilation last ended.",
      [&](const auto& job) {
        return Seconds(listing.history().now_ns() -
                       Greatest(job, std::mem_fn(&v1::Progress::progress_ns)));
      });
  text += GaugeHeading("phase_ratio", "A phase's share of about the last minute of steps.");
  for (const auto& [labels, job] : jobs) {
    std::map<std::string, double> shares;
    for (const v1::Progress* progress : job) {
      for (const auto& [phase, share] : progress->phase_shares()) {
        shares[phase] += share / static_cast<double>(job.size());
      }
    }
    for (const auto& [phase, share] : shares) {
      add_sample("phase_ratio", absl::StrCat(labels, ",", LabelText("phase", phase)), share);
    }
  }
  return text;
}

}  // namespace planetrace
