#include "client/report/gate.h"

#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/diagnose/kernel_names.h"
#include "client/diagnose/number_text.h"
#include "client/report/table.h"
#include "re2/re2.h"

namespace planetrace::report {
namespace {

// Each view names at most so many things, and only those with this share of the step's growth.
constexpr size_t kMaxGrownPerView = 3;
constexpr double kMinGrowthShare = 0.1;
constexpr std::pair<const char*, const char*> kGateViews[] = {{"step_parts", "part"},
                                                              {"code", "code"},
                                                              {"workers", "workers' code"},
                                                              {"scopes", "scope"},
                                                              {"kernels", "kernel"}};

std::string ShareText(double share) { return absl::StrFormat("%.1f%%", 100 * share); }
std::string LimitText(double limit) { return absl::StrFormat("the limit of %g%%", 100 * limit); }

double MeanStepNs(const GateJob& job) {
  return std::accumulate(job.step_ns.begin(), job.step_ns.end(), 0.0) /
         static_cast<double>(job.step_ns.size());
}

bool IsLoading(const Growth& growth) {
  return growth.view == "step_parts" && growth.name == "loading";
}

std::vector<Growth> WhatGrew(const GateJob& before, const GateJob& now, double step_growth_ns) {
  std::vector<Growth> all;
  for (const auto& [view, noun] : kGateViews) {
    // What workers do costs a step nothing unless it waits for them.
    const bool is_of_workers = view == absl::string_view("workers");
    if (is_of_workers && std::none_of(all.begin(), all.end(), IsLoading)) continue;
    // A view that only the new run recorded would seem to have grown from nothing. Workers that
    // only idle have no times either, though.
    const auto first = before.costs.lower_bound({view, ""});
    const bool is_in_baseline = first != before.costs.end() && first->first.first == view;
    if (!is_in_baseline && !is_of_workers) continue;
    std::vector<Growth> grown;
    for (const auto& [key, cost] : now.costs) {
      if (key.first != view) continue;
      const auto old = before.costs.find(key);
      const double old_ns = old == before.costs.end() ? 0 : old->second.ns;
      if (cost.ns - old_ns >= kMinGrowthShare * step_growth_ns) {
        grown.push_back({view, cost.name, cost.ns, old_ns});
      }
    }
    std::stable_sort(grown.begin(), grown.end(), [](const Growth& a, const Growth& b) {
      return a.ns - a.baseline_ns > b.ns - b.baseline_ns;
    });
    grown.resize(std::min(grown.size(), kMaxGrownPerView));
    all.insert(all.end(), grown.begin(), grown.end());
  }
  return all;
}

std::string GrowthText(const Growth& growth) {
  const char* noun = "";
  for (const auto& [view, word] : kGateViews) noun = growth.view == view ? word : noun;
  return absl::StrCat(FormatNumber(growth.ns - growth.baseline_ns, Unit::kTimeChange),
                      " a step in the ", noun, " ",
                      growth.view == "kernels" ? ShortKernelName(growth.name) : growth.name, ": ",
                      TimeText(growth.baseline_ns), " to ", TimeText(growth.ns), ".");
}

void Weigh(const GateJob& before, const GateJob& now, double limit, JobVerdict& job) {
  const StepChange step = job.measured.emplace(MeasureStepChange(before.step_ns, now.step_ns));
  const double mean_change = MeanStepNs(now) / MeanStepNs(before) - 1;
  const double gap_change = (now.between_steps_ns - before.between_steps_ns) / step.baseline_ns;
  job.summary = absl::StrCat("steps take ", ShareText(std::abs(step.change)),
                             step.change < 0 ? " less" : " more", " time, ",
                             TimeText(step.baseline_ns), " to ", TimeText(step.ns));
  const std::string noise = "their noise of " + ShareText(step.noise);
  job.verdict = GateVerdict::kUnclear;
  if (step.change > limit && step.change > step.noise) {
    job.verdict = GateVerdict::kSlower;
    absl::StrAppend(&job.summary, ", which is past ", LimitText(limit), " and ", noise, ".");
    job.grew = WhatGrew(before, now, step.ns - step.baseline_ns);
    if (job.grew.empty())
      job.notes.emplace_back("Nothing that both runs recorded accounts for it.");
  } else if (step.noise > limit && step.change + step.noise > limit) {
    absl::StrAppend(&job.summary, ", but ", noise, " could hide a change past ", LimitText(limit),
                    ". Record more steps, or use a quieter machine.");
  } else if (mean_change > limit && mean_change > step.noise) {
    absl::StrAppend(&job.summary, ", but a few slow ones put their mean up by ",
                    ShareText(mean_change), ", past ", LimitText(limit),
                    ". Record more steps to see whether those recur.");
  } else if (gap_change > std::max(limit, step.noise)) {
    absl::StrAppend(&job.summary, ", but the time between them, which is not judged, went from ",
                    TimeText(before.between_steps_ns), " to ", TimeText(now.between_steps_ns),
                    ". Mark steps so that they hold it.");
  } else {
    job.verdict = GateVerdict::kPassed;
    absl::StrAppend(&job.summary, ", which is within ", LimitText(limit), ". Their noise is ",
                    ShareText(step.noise), ".");
  }
}

// One of the two may be null.
JobVerdict JudgeJob(const GateJob* before, const GateJob* now, double limit) {
  const GateJob& named = now != nullptr ? *now : *before;
  JobVerdict job{.job = named.name,
                 .steps = now != nullptr ? now->step_ns.size() : 0,
                 .baseline_steps = before != nullptr ? before->step_ns.size() : 0};
  if (before == nullptr || now == nullptr) {
    job.summary =
        absl::StrCat("it has no partner in ", now != nullptr ? "the baseline" : "this run",
                     ". Jobs pair up by name: choose one with --host or --rank, or "
                     "capture only that one.");
  } else if (std::min(job.steps, job.baseline_steps) < analysis::kEnoughSteps) {
    job.summary = absl::StrCat("it takes ", analysis::kEnoughSteps,
                               " whole steps after start-up to tell a change from noise, and this "
                               "run has ",
                               job.steps, " and the baseline ", job.baseline_steps, ".");
  } else {
    Weigh(*before, *now, limit, job);
    if (now->ranks != before->ranks) {
      job.notes.push_back(absl::StrCat("This run has steps of ", Plural(now->ranks, "rank"),
                                       ", and the baseline of ", before->ranks, "."));
    }
  }
  if (!named.label.empty()) {
    job.summary = absl::StrCat("in ", now != nullptr ? "" : "the baseline's ", named.label, ", ",
                               job.summary);
  }
  return job;
}

// By name, where each run has the name once. Most names differ from run to run, so if one job is
// then left on each side, those two are partners.
std::vector<std::pair<const GateJob*, const GateJob*>> PairJobs(const GateRun& baseline,
                                                                const GateRun& run) {
  std::map<std::string, std::array<std::vector<const GateJob*>, 2>> by_name;
  for (const GateJob& job : baseline.jobs) by_name[job.name][0].push_back(&job);
  for (const GateJob& job : run.jobs) by_name[job.name][1].push_back(&job);
  std::vector<std::pair<const GateJob*, const GateJob*>> pairs;
  std::array<std::vector<const GateJob*>, 2> left;
  for (const auto& [name, sides] : by_name) {
    if (sides[0].size() == 1 && sides[1].size() == 1) {
      pairs.emplace_back(sides[0][0], sides[1][0]);
      continue;
    }
    for (size_t i = 0; i < 2; ++i) left[i].insert(left[i].end(), sides[i].begin(), sides[i].end());
  }
  if (left[0].size() == 1 && left[1].size() == 1) {
    pairs.emplace_back(left[0][0], left[1][0]);
    return pairs;
  }
  for (const GateJob* job : left[1]) pairs.emplace_back(nullptr, job);
  for (const GateJob* job : left[0]) pairs.emplace_back(job, nullptr);
  return pairs;
}

std::string GateHeadline(GateVerdict verdict, absl::string_view reason) {
  constexpr const char* kWords[] = {"Passed", "Unclear", "Not compared", "Slower"};
  return absl::StrCat(kWords[static_cast<int>(verdict)], ": ", reason);
}

}  // namespace

const char* NameOf(GateVerdict verdict) {
  constexpr const char* kNames[] = {"passed", "unclear", "not_compared", "slower"};
  return kNames[static_cast<int>(verdict)];
}

std::vector<std::string> Gate::Lines() const {
  std::vector<std::string> lines = {summary};
  for (const JobVerdict& job : jobs) {
    if (job.summary != summary) lines.push_back(job.summary);
    for (const Growth& growth : job.grew) lines.push_back(GrowthText(growth));
    lines.insert(lines.end(), job.notes.begin(), job.notes.end());
  }
  return lines;
}

absl::StatusOr<double> ParseGateLimit(const std::string& text) {
  double percent = 0;
  std::string sign;
  if (!RE2::FullMatch(text, R"(\s*\+?(\d{1,6}(?:\.\d*)?|\.\d+)\s*(%?)\s*)", &percent, &sign)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--fail-if-slower: '", text, "' is not a percentage: write it like 5% or 2.5%"));
  }
  if (sign.empty() && percent > 0 && percent < 1) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--fail-if-slower: '%s' is unclear: write %g%% or %g%%", text, 100 * percent, percent));
  }
  return percent / 100;
}

Gate JudgeGate(const GateRun& baseline, const GateRun& run, double limit) {
  Gate gate{.limit = limit};
  if (run.jobs.empty() || baseline.jobs.empty()) {
    const char* which = !run.jobs.empty()        ? "the baseline has no"
                        : !baseline.jobs.empty() ? "this run has no"
                                                 : "neither run has a";
    gate.summary = GateHeadline(gate.verdict, absl::StrCat(which, " whole step."));
    return gate;
  }
  for (const auto& [before, now] : PairJobs(baseline, run)) {
    JobVerdict& job = gate.jobs.emplace_back(JudgeJob(before, now, limit));
    job.summary = GateHeadline(job.verdict, job.summary);
  }
  std::stable_sort(gate.jobs.begin(), gate.jobs.end(),
                   [](const JobVerdict& a, const JobVerdict& b) { return a.verdict > b.verdict; });
  gate.verdict = gate.jobs[0].verdict;
  gate.summary = gate.jobs[0].summary;
  // The step in which a job hangs or dies is not whole, so its slowness shows in no step's time.
  if (!run.incident.empty() && gate.verdict < GateVerdict::kNotCompared) {
    gate.verdict = GateVerdict::kNotCompared;
    gate.summary =
        GateHeadline(gate.verdict, absl::StrCat("this run broke off. ", run.incident, "."));
  }
  return gate;
}

}  // namespace planetrace::report
