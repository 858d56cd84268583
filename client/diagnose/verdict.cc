#include "client/diagnose/verdict.h"

#include "absl/strings/str_cat.h"
#include "client/diagnose/hangs/hangs.h"
#include "client/diagnose/losses/slow_calls.h"
#include "client/diagnose/losses/time_findings.h"
#include "client/scan/ranks_text.h"
#include "proto/base/units.h"

namespace planetrace::report {
namespace {

constexpr size_t kMaxJobsListed = 8;

std::string ProcessesText(uint64_t count) { return Plural(count, "process", "processes"); }

void AddRankChecks(const Profile& profile, const std::vector<Stragglers>& stragglers,
                   const std::vector<SlowJob>& replays, Verdict& verdict) {
  std::vector<std::string> unchecked;
  for (size_t i = 0; i < profile.jobs.size(); ++i) {
    const Job& job = profile.jobs[i];
    const Stragglers& result = stragglers[i];
    const std::string subject = job.label.empty() ? "Stragglers" : "Stragglers in " + job.label;
    const bool is_compared = result.method != Stragglers::Method::kNone;
    if (is_compared && replays[i].steps < 2) {
      unchecked.push_back(subject +
                          ": that takes two whole steps, or three collectives of a kind.");
    } else if (is_compared && replays[i].processes < 2) {
      unchecked.push_back(subject + ": only one rank shows both steps and collectives.");
    } else if (is_compared && !replays[i].has_peers) {
      verdict.checked.push_back(absl::StrCat("Pipeline stages", job.label.empty() ? "" : " in ",
                                             job.label, ": ", replays[i].processes, " in ",
                                             Plural(replays[i].steps, "step"), "."));
      unchecked.push_back(subject + ": no two ranks do the same work.");
    } else if (is_compared) {
      const bool by_steps = result.method == Stragglers::Method::kSteps;
      verdict.checked.push_back(absl::StrCat(
          subject, ": ", ProcessesText(replays[i].processes), by_steps ? " in " : " at ",
          Plural(result.compared, by_steps ? "step" : "collective"), "."));
      if (const size_t left_out = job.members.size() - replays[i].processes;
          left_out > 0 && job.world_size > 0) {
        unchecked.push_back(
            absl::StrCat("Whether the job waits for ", Plural(left_out, "rank"),
                         job.label.empty() ? "" : " of " + job.label,
                         ": they have no steps or collectives in common with the others."));
      }
    } else if (job.is_ambiguous) {
      unchecked.push_back(subject +
                          ": several processes have the same rank, and nothing tells their jobs "
                          "apart. Report on each job alone, or choose one with --host.");
    } else if (job.world_size > 0 && job.members.size() > 1) {
      unchecked.push_back(subject + ": the ranks have no timed collectives or steps in common.");
    }
    if (!job.uncaptured_ranks.empty()) {
      unchecked.push_back(
          absl::StrCat("Whether the job waits for ", UncapturedRanksText(job), ": not captured."));
    }
  }
  if (verdict.checked.empty() && unchecked.empty()) {
    unchecked.emplace_back(
        "Stragglers: that takes two processes of one job with collectives or steps in common.");
  }
  for (std::vector<std::string>* lines : {&verdict.checked, &unchecked}) {
    if (lines->size() <= 2 * kMaxJobsListed) continue;
    const size_t more = lines->size() - kMaxJobsListed;
    lines->resize(kMaxJobsListed);
    lines->push_back(absl::StrCat("And ", more, " more like these."));
  }
  verdict.not_checked = std::move(unchecked);
}

void AddHangCheck(const Profile& profile, Verdict& verdict) {
  if (std::any_of(profile.jobs.begin(), profile.jobs.end(),
                  [&](const Job& job) { return CanShowHang(profile, job); })) {
    verdict.checked.emplace_back("Hangs: ranks that wait for others when the capture ends.");
  } else {
    verdict.not_checked.emplace_back(
        "Hangs: that takes half a second of two ranks' stacks or collectives, or of one process's "
        "steps and stacks.");
  }
}

void AddTimeChecks(const Profile& profile, const std::vector<SlowJob>& replays, Verdict& verdict) {
  ListTimeChecks(profile, verdict.checked, verdict.not_checked);
  size_t with_steps = 0;
  for (const SlowJob& replay : replays) with_steps += replay.with_enough_steps;
  if (with_steps > 0) {
    verdict.checked.push_back(absl::StrCat("Slow steps: ", ProcessesText(with_steps), "."));
  } else {
    verdict.not_checked.emplace_back("Slow steps: that takes five whole steps.");
  }
}

void AddLinkCheck(const std::vector<SlowJob>& replays, Verdict& verdict) {
  if (std::ranges::any_of(replays, &SlowJob::sees_links)) {
    verdict.checked.emplace_back(
        "Slow links: each group's transfers, against like groups' and its own.");
  } else if (std::ranges::any_of(replays, [](const SlowJob& job) { return job.processes > 1; })) {
    verdict.not_checked.emplace_back(
        "Slow links: that takes every rank, and timed transfers between GPUs or hosts.");
  }
}

std::string NoStragglerText(const std::vector<Stragglers>& stragglers,
                            const std::vector<SlowJob>& replays) {
  int64_t collectives = 0;
  int64_t steps = 0;
  bool skips_first_step = false;
  for (const Stragglers& job : stragglers) {
    if (replays[&job - stragglers.data()].steps < 2) continue;
    (job.method == Stragglers::Method::kSteps ? steps : collectives) += job.compared;
    skips_first_step = skips_first_step || job.skips_first_step;
  }
  std::string text;
  if (collectives > 0) {
    text = absl::StrCat("No process holds up the others at ", Plural(collectives, "collective"),
                        skips_first_step ? " after the first step." : ".");
  }
  if (steps > 0) {
    absl::StrAppend(&text, text.empty() ? "" : " ",
                    "No process works clearly longer than the others in ", Plural(steps, "step"),
                    ".");
  }
  return text;
}

// Why the cause of a slow job may lie outside what was judged. Empty if nothing is missing.
std::string BlindSpotText(const Profile& profile) {
  for (const Job& job : profile.jobs) {
    if (job.uncaptured_ranks.empty()) continue;
    return absl::StrCat("the cause may be in ", UncapturedRanksText(job),
                        ", which nobody captured.");
  }
  const auto is_ambiguous = [](const Job& job) { return job.is_ambiguous; };
  if (std::any_of(profile.jobs.begin(), profile.jobs.end(), is_ambiguous)) {
    return "ranks could not be compared.";
  }
  return profile.missing.empty() ? "" : "the capture is incomplete.";
}

}  // namespace

Verdict VerdictOnRanks(const Profile& profile, const std::vector<Stragglers>& stragglers,
                       const std::vector<SlowJob>& replays) {
  Verdict verdict{NoStragglerText(stragglers, replays)};
  AddRankChecks(profile, stragglers, replays, verdict);
  AddHangCheck(profile, verdict);
  if (const std::string blind_spot = BlindSpotText(profile);
      !blind_spot.empty() && !verdict.without_findings.empty()) {
    absl::StrAppend(&verdict.without_findings, " But ", blind_spot);
  }
  return verdict;
}

Verdict VerdictOnAll(const Profile& profile, const std::vector<Stragglers>& stragglers,
                     const std::vector<SlowJob>& replays) {
  Verdict verdict;
  AddRankChecks(profile, stragglers, replays, verdict);
  AddLinkCheck(replays, verdict);
  AddTimeChecks(profile, replays, verdict);
  // That a job does not hang says nothing of its speed.
  bool has_judged = !verdict.checked.empty();
  const auto shows_calls = [&](const Job& job) { return CanShowSlowCalls(profile, job); };
  if (std::ranges::any_of(profile.jobs, shows_calls)) {
    verdict.checked.emplace_back("Slow calls: those that take far longer than most of their kind.");
    // That is enough for a server, but not for ranks that should have shown steps.
    has_judged = has_judged || std::ranges::any_of(profile.jobs, [&](const Job& job) {
                   return job.members.empty() && shows_calls(job);
                 });
  }
  AddHangCheck(profile, verdict);
  const std::string blind_spot = BlindSpotText(profile);
  const std::string no_straggler = NoStragglerText(stragglers, replays);
  if (!has_judged) {
    verdict.without_findings = "The capture holds too little to judge.";
  } else if (!blind_spot.empty()) {
    verdict.without_findings = "What was captured gives no finding, but " + blind_spot;
  } else {
    verdict.without_findings =
        absl::StrCat("Nothing stands out.", no_straggler.empty() ? "" : " ", no_straggler);
  }
  return verdict;
}

}  // namespace planetrace::report
