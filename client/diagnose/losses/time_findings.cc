#include "client/diagnose/losses/time_findings.h"

#include "absl/strings/str_cat.h"
#include "client/diagnose/hangs/hangs.h"
#include "client/diagnose/losses/data_loading.h"
#include "client/diagnose/losses/gpu_losses.h"
#include "client/diagnose/losses/memory_growth.h"
#include "client/diagnose/losses/recompilation.h"
#include "client/scan/gpu_time.h"
#include "proto/base/units.h"

namespace planetrace::report {

std::vector<Finding> FindingsOnTime(const Profile& profile, const Job& job) {
  const std::span processes(&profile.processes[job.processes[0]], job.processes.size());
  std::vector<Finding> findings;
  const auto add = [&](std::optional<Finding> finding) {
    if (finding) findings.push_back(*std::move(finding));
  };
  add(FindRecompilation(profile, job));
  add(FindSlowLoading(profile, job));
  for (Finding& finding : findings) {
    if (finding.cost < 1) finding.speedup = 1 / (1 - finding.cost);
  }
  std::vector<Finding> of_gpus = FindGpuLosses(profile, processes);
  // With no whole step to go by, nothing tells a hang's time from the rest.
  const bool has_steps = std::ranges::any_of(
      processes, [](const ProcessProfile& process) { return !process.steps.empty(); });
  if (!has_steps && !of_gpus.empty() && !FindingsOnHangs(profile, job).empty()) of_gpus.clear();
  for (Finding& loss : of_gpus) add(std::move(loss));
  for (Finding& growth : FindMemoryGrowth(profile, job)) add(std::move(growth));
  std::ranges::stable_sort(findings, std::greater(), &Finding::cost);
  for (Finding& finding : findings) {
    if (IsAboutSharedCard(finding)) continue;
    finding.job = job.name;
    // One that names ranks has named their job too.
    if (!job.label.empty() && finding.ranks.empty()) {
      absl::StrAppend(&finding.summary, " in ", job.label);
    }
  }
  return findings;
}

void ListTimeChecks(const Profile& profile, std::vector<std::string>& checked,
                    std::vector<std::string>& not_checked) {
  const auto add = [&](const char* subject, auto can_check, const char* why_not) {
    if (const uint64_t count = std::ranges::count_if(profile.processes, can_check); count > 0) {
      checked.push_back(absl::StrCat(subject, ": ", Plural(count, "process", "processes"), "."));
    } else {
      not_checked.push_back(absl::StrCat(subject, ": ", why_not));
    }
  };
  const auto uses_gpu = [&](const ProcessProfile& process) {
    return SplitWorkingGpuTime(profile, {&process, 1}).gpus > 0;
  };
  add("Idle GPUs, and exposed communication and copies", uses_gpu,
      profile.is_all_history ? "the history holds no GPU work." : "no GPU work was recorded.");
  add("Data loading", CanShowLoading,
      "no step shows a call of PyTorch's DataLoader or of TensorFlow's IteratorGetNext.");
  add("Recompilation", CanShowRecompilation, "no steps of PyTorch or JAX were recorded.");
  add("Growing memory", CanShowMemoryGrowth,
      "that takes counters from a few seconds of steps, or from 30 s without steps.");
}

}  // namespace planetrace::report
