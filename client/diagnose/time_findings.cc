#include "client/diagnose/time_findings.h"

#include "absl/strings/str_cat.h"
#include "client/diagnose/findings.h"
#include "client/diagnose/number_text.h"
#include "client/scan/gpu_time.h"
#include "proto/base/units.h"

namespace planetrace::report {
namespace {

// Below these shares of the time a loss is not worth a finding.
constexpr double kMinIdleShare = 0.25;
constexpr double kMinCommunicationShare = 0.15;
constexpr double kMinCopyShare = 0.1;
constexpr double kMinLoaderShare = 0.15;
constexpr double kMinSlowStepShare = 0.1;
// A function explains the waits for batches only if it takes this share of their time.
constexpr double kMinLoaderCauseShare = 0.25;

using Processes = std::span<const ProcessProfile>;
using CostedFindings = std::vector<std::pair<double, Finding>>;

std::string DescribeLargest(const Profile& profile, Kind kind) {
  const Node* largest = &profile.kernels[kRoot];
  for (NodeId id = kRoot + 1; id < profile.kernels.size(); ++id) {
    const Node& node = profile.kernels[id];
    if (node.kind == kind && node.self_ps > largest->self_ps) largest = &node;
  }
  return absl::StrCat("The largest part is ", profile.names[largest->name], ": ",
                      Plural(largest->calls.count(), "call"), ", ",
                      TimeText(largest->calls.total_ns()), " over all GPUs.");
}

void AddShortKernels(Processes processes, Finding& finding) {
  int64_t all = 0;
  int64_t brief = 0;
  for (const ProcessProfile& process : processes) {
    all += process.kernels;
    brief += process.brief_launches;
  }
  if (brief * 2 <= all) return;
  finding.evidence.push_back(
      absl::StrCat(FormatCount(brief), " of ", Plural(all, "kernel"),
                   " are launched one by one and take under ", TimeText(ToNs(kLaunchCostPs)),
                   ", about what a launch costs the host. CUDA graphs or fusion would help."));
}

void FindGpuLosses(const Profile& profile, Processes processes, CostedFindings& findings) {
  const GpuSplit split = SplitWorkingGpuTime(profile, processes);
  const bool has_steps = std::any_of(processes.begin(), processes.end(), [](auto& process) {
    return !process.gpus.empty() && process.in_training.gpu_wall_ps() > 0;
  });
  const char* period = has_steps                  ? " of training"
                       : processes[0].is_imported ? ""
                                                  : " from the first work to the last";
  const double window_ns = split.total_ns();
  const auto add = [&](const char* kind, double ns, const char* what) -> Finding& {
    Finding finding{kind, absl::StrCat(what, PercentText(ns / window_ns), " of the time")};
    finding.evidence.push_back(absl::StrCat(TimeText(ns), " of ", TimeText(window_ns), period,
                                            split.gpus > 1 ? ", on the average GPU." : "."));
    return findings.emplace_back(ns / window_ns, std::move(finding)).second;
  };
  if (split.idle_ns > kMinIdleShare * window_ns) {
    Finding& finding = add("gpu_idle", split.idle_ns, "GPUs are idle for ");
    AddShortKernels(processes, finding);
  }
  if (split.communication_ns > kMinCommunicationShare * window_ns) {
    add("exposed_communication", split.communication_ns, "GPUs do nothing but communicate for ")
        .evidence.push_back(DescribeLargest(profile, Kind::kCommunication));
  }
  if (split.copy_ns > kMinCopyShare * window_ns) {
    add("exposed_copies", split.copy_ns, "GPUs do nothing but copy for ")
        .evidence.push_back(DescribeLargest(profile, Kind::kCopy));
  }
}

void FindSlowLoading(const Profile& profile, Processes processes, CostedFindings& findings) {
  SumPs training_ps = 0;
  SumPs loader_ps = 0;
  int64_t calls = 0;
  NameId loader = kNoName;
  for (const ProcessProfile& process : processes) {
    training_ps += process.in_training.wall_ps;
    loader_ps += process.in_training.loader_ps;
    calls += process.in_training.loader_calls;
    if (process.in_training.loader_calls > 0) loader = process.loader;
  }
  const double share = ToNs(loader_ps) / ToNs(training_ps);
  if (calls == 0 || !(share >= kMinLoaderShare)) return;
  findings.push_back(
      {share,
       {"data_loading",
        absl::StrCat("Getting the next batch takes ", PercentText(share), " of the step time"),
        {absl::StrCat(profile.names[loader], ": ", Plural(calls, "call"), ", ",
                      TimeText(ToNs(loader_ps) / static_cast<double>(calls)), " on average.")}}});
  const std::optional<Cause> cause = FindLoaderCause(profile, processes);
  // Else the wait is not for the batches to be made, but for them to be handed over.
  if (!cause || cause->own_ns < kMinLoaderCauseShare * ToNs(loader_ps)) return;
  findings.back().second.evidence.push_back(absl::StrCat(
      "Making the batches takes ", cause->is_sampled ? "about " : "", TimeText(cause->own_ns),
      ", over all processes, in ", DescribeStack(cause->stack)));
}

void FindSlowSteps(const Profile& profile, Processes processes, CostedFindings& findings) {
  double all_ns = 0;
  int64_t all_count = 0;
  double lost_ns = 0;
  int64_t count = 0;
  double worst_ns = 0;
  std::string worst;
  for (const ProcessProfile& process : processes) {
    if (process.step_times.count() < kEnoughSteps) continue;
    const double usual_ns = process.step_times.PercentileNs(50);
    for (const Step& step :
         std::span(process.steps).subspan(process.first_step_is_start_up ? 1 : 0)) {
      const double ns = ToNs(step.ps());
      all_ns += ns;
      ++all_count;
      if (ns < 2 * usual_ns) continue;
      lost_ns += ns - usual_ns;
      ++count;
      if (ns <= worst_ns) continue;
      worst_ns = ns;
      worst = absl::StrCat("The slowest is step ", step.number, " of ", process.label, ", ",
                           TimeText(profile.SinceOriginNs(step.start_ps)),
                           " into the capture: ", TimeText(ns), " against the usual ",
                           TimeText(usual_ns), ".");
    }
  }
  const double share = lost_ns / all_ns;
  if (!(share >= kMinSlowStepShare)) return;
  findings.push_back(
      {share,
       {"slow_steps",
        absl::StrCat("Unusually slow steps cost ", PercentText(share), " of the step time"),
        {absl::StrCat(FormatCount(count), " of ", Plural(all_count, "step"),
                      " took at least twice their process's median."),
         worst}}});
}

}  // namespace

std::vector<Finding> FindingsOnTime(const Profile& profile, const Job& job) {
  CostedFindings costed;
  const Processes processes(&profile.processes[job.processes[0]], job.processes.size());
  FindGpuLosses(profile, processes, costed);
  FindSlowLoading(profile, processes, costed);
  FindSlowSteps(profile, processes, costed);
  std::stable_sort(costed.begin(), costed.end(),
                   [](auto& a, auto& b) { return a.first > b.first; });
  std::vector<Finding> findings;
  for (auto& [cost, finding] : costed) {
    finding.job = job.name;
    finding.cost = cost;
    if (!job.label.empty()) absl::StrAppend(&finding.summary, " in ", job.label);
    findings.push_back(std::move(finding));
  }
  return findings;
}

}  // namespace planetrace::report
