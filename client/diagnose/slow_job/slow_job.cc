#include "client/diagnose/slow_job/slow_job.h"

#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "client/diagnose/number_text.h"
#include "client/diagnose/slow_job/transfer_series.h"
#include "client/replay/replay.h"
#include "client/replay/what_if.h"

namespace planetrace::report {
namespace {

// A replay that misses the measured step time by this much has not understood the job.
constexpr double kMaxReplayError = 0.05;

// The history has no GPU work. So where a capture follows it, the two parts show different things,
// and are replayed apart. Returns when the second begins, or INT64_MIN if there is only one.
int64_t GpuSeenFromPs(const Profile& profile, const Job& job) {
  int64_t from_ps = INT64_MIN;
  for (const int i : job.members) {
    const ProcessProfile& process = profile.processes[i];
    if (process.history_until_ps != 0 && !process.gpus.empty()) {
      from_ps = std::max(from_ps, process.history_until_ps);
    }
  }
  return from_ps;
}

void NoteDoubts(const Job& job, const JobGraph& graph, SlowJob& result) {
  const auto has_speedup = [](const Finding& finding) { return finding.speedup.has_value(); };
  if (graph.lanes.size() < 2) return;
  const std::string of_job = job.label.empty() ? "" : " of " + job.label;
  if (graph.basis == JobGraph::Basis::kMeetings) {
    const double replayed_ns = ReplayStepNs(graph, graph.measured);
    const double measured_ns = MeasuredStepNs(graph);
    if (!(std::abs(replayed_ns / measured_ns - 1) >= kMaxReplayError)) return;
    result.notes.push_back(absl::StrCat(
        "A replay", of_job, " gives steps of ", TimeText(replayed_ns), " against the measured ",
        TimeText(measured_ns), ", so it misses something, and its gains are rough."));
  } else if (graph.is_folded && std::ranges::any_of(result.findings, has_speedup)) {
    result.notes.push_back(absl::StrCat("The ranks", of_job,
                                        " make too many collectives to replay "
                                        "each, so gains assume that they meet once in each step."));
  } else if (std::ranges::any_of(result.findings, has_speedup)) {
    const char* why = graph.basis == JobGraph::Basis::kWaits     ? "for whom they wait"
                      : graph.basis == JobGraph::Basis::kEntries ? "when their collectives end"
                                                                 : "any collectives";
    result.notes.push_back(absl::StrCat("The ranks", of_job, " do not show ", why,
                                        ", so gains assume that they meet once in each step."));
  }
}

// Only the transfers are the network's doing. The rest of the time in collectives is waiting.
void SplitCommunication(const Mending& mending, Finding& finding) {
  const JobGraph& graph = mending.graph();
  const double folded_ns = graph.is_folded ? FoldedTransfersNs(mending) : 0;
  if ((graph.basis != JobGraph::Basis::kMeetings && folded_ns == 0) || graph.has_unseen_ranks)
    return;
  const double share = finding.cost;
  const auto mend = [&](Times& times) {
    for (double& ns : times.transfer_ns) ns = graph.is_folded ? std::max(0.0, ns - folded_ns) : 0;
  };
  SetSpeedup(mending.Try(mend).speedup, finding);
  finding.evidence.push_back(absl::StrCat(
      "Transfers cost ", PercentText(finding.cost),
      " of the step time, and the gain is theirs. The rest is waiting for other ranks."));
  if (2 * finding.cost >= share) return;
  finding.cause = RootCause::kUnknown;
  finding.advice = graph.roles.size() > 1 ? "Stages wait while the pipeline fills and drains: use "
                                            "more microbatches, or an interleaved schedule."
                                          : "See --view stragglers for who comes last.";
}

// For each lane, the share of its loading that the whole job has. A rank that loads far longer than
// the others is a straggler for the rest.
std::vector<double> CommonSharesOfLoading(const Mending& mending) {
  constexpr double kMostTimesUsual = 1.5;
  std::vector<double> means_ns;
  for (const Lane& lane : mending.graph().lanes) {
    double& ns = means_ns.emplace_back();
    for (const RankStep& step : lane.steps)
      ns += ToNs(mending.PartsOf(step).loading_ps) / static_cast<double>(lane.steps.size());
  }
  std::vector<double> loading_ns = means_ns;
  std::erase(loading_ns, 0);
  const double usual_ns = Median(std::move(loading_ns));
  for (double& ns : means_ns) ns = ns > kMostTimesUsual * usual_ns ? usual_ns / ns : 1;
  return means_ns;
}

void AddSpeedups(const Mending& mending, std::span<Finding> losses) {
  for (Finding& finding : losses) {
    if (finding.kind == "exposed_communication") SplitCommunication(mending, finding);
    const bool is_loading = finding.kind == "data_loading";
    if (!is_loading && finding.kind != "recompilation") continue;
    const std::vector<double> shares = CommonSharesOfLoading(mending);
    bool has_parts = false;
    const auto ns_of = [&](const RankStep& step) {
      const analysis::StepParts parts = mending.PartsOf(step);
      const int64_t ps = is_loading ? parts.loading_ps : parts.compilation_ps;
      has_parts = has_parts || ps > 0;
      return mending.ExposedNs(step, ps) * (is_loading ? shares[step.lane] : 1);
    };
    const double speedup =
        mending.Try([&](Times& times) { TakeOutWork(mending.graph(), ns_of, times); }).speedup;
    // Another tool's trace has these times in all, but not step by step.
    if (has_parts) {
      SetSpeedup(speedup, finding);
    } else if (finding.cost < 1) {
      finding.speedup = 1 / (1 - finding.cost);
    }
  }
}

// Where waits do not show, as NCCL's do not in a history, the ranks that a stall holds up have a
// long step too, often the next one. That is the same loss, with nothing to explain it.
void DropEchoesOfStalls(const JobGraph& graph, std::vector<Finding>& findings) {
  constexpr double kLeastShareOfEcho = 0.8;
  if (graph.basis != JobGraph::Basis::kSteps && graph.basis != JobGraph::Basis::kEntries) return;
  double stalls_cost = 0;
  for (const Finding& finding : findings) {
    if (finding.kind == "slow_steps" && !finding.ranks.empty()) stalls_cost += finding.cost;
  }
  std::erase_if(findings, [&](const Finding& finding) {
    return finding.kind == "slow_steps" && finding.ranks.empty() &&
           finding.cause == RootCause::kUnknown && stalls_cost >= kLeastShareOfEcho * finding.cost;
  });
}

SlowJob ReplayPart(const Profile& profile, const Job& job, const Interval& time,
                   std::span<Finding> losses) {
  const JobGraph graph = BuildJobGraph(profile, job, time);
  if (graph.lanes.empty()) return {};
  SlowJob result{.processes = graph.lanes.size(),
                 .steps = graph.step_count,
                 .has_peers = graph.roles.size() < graph.lanes.size()};
  for (const Lane& lane : graph.lanes)
    result.with_enough_steps += std::ssize(lane.steps) >= kEnoughSteps ? 1 : 0;
  Mending mending(profile, job, graph);
  AddSpeedups(mending, losses);
  FindSlowRanks(mending, result.findings);
  FindStarvedRank(mending, result.findings);
  result.sees_links = FindSlowLinks(mending, result.findings);
  FindSlowSteps(mending, result.findings);
  DropEchoesOfStalls(graph, result.findings);
  FindUnevenWork(mending, result.findings);
  FindUnevenStages(mending, result.findings);
  NoteDoubts(job, graph, result);
  return result;
}

// Where collectives were folded, the latest steps still have theirs. Those show more of what is
// slow in every step, such as a link. All steps together show what is rare, or slight.
SlowJob ReplayFoldedOrNot(const Profile& profile, const Job& job, const Interval& time,
                          std::span<Finding> losses) {
  const Interval unfolded{FoldedUntilPs(profile, job), time.end_ps};
  if (unfolded.start_ps <= time.start_ps) return ReplayPart(profile, job, time, losses);
  const auto has_enough_steps = [&](int i) {
    return std::ranges::count_if(profile.processes[i].steps, [&](const Step& step) {
             return step.start_ps >= unfolded.start_ps && step.end_ps <= unfolded.end_ps;
           }) >= kEnoughSteps;
  };
  if (std::ranges::none_of(job.members, has_enough_steps)) {
    return ReplayPart(profile, job, time, losses);
  }
  SlowJob latest = ReplayPart(profile, job, unfolded, losses);
  SlowJob all = ReplayPart(profile, job, time, {});
  const auto is_rare = [](const Finding& finding) { return finding.kind == "slow_steps"; };
  std::erase_if(latest.findings, is_rare);
  if (latest.findings.empty()) return all;
  // Any other finding that names no rank, or one of theirs, is the same fault seen less well.
  absl::flat_hash_set<int> blamed;
  for (const Finding& finding : latest.findings)
    blamed.insert(finding.ranks.begin(), finding.ranks.end());
  std::erase_if(all.findings, [&](const Finding& finding) {
    return !is_rare(finding) &&
           (finding.ranks.empty() ||
            std::ranges::any_of(finding.ranks, [&](int rank) { return blamed.contains(rank); }));
  });
  if (all.findings.empty()) all.notes.clear();
  std::ranges::move(latest.findings, std::back_inserter(all.findings));
  std::ranges::move(latest.notes, std::back_inserter(all.notes));
  return all;
}

// For a job whose processes cannot be compared, as when it has only one.
SlowJob ReplayEachAlone(const Profile& profile, const Job& job, std::span<Finding> losses) {
  std::vector<int> stepping = job.processes;
  std::erase_if(stepping, [&](int i) { return profile.processes[i].steps.empty(); });
  SlowJob all;
  for (const int i : stepping) {
    const Job alone{.name = job.name,
                    .label = stepping.size() > 1 ? profile.processes[i].label : job.label,
                    .members = {i}};
    SlowJob own = ReplayJob(profile, alone, stepping.size() == 1 ? losses : std::span<Finding>());
    all.with_enough_steps += own.with_enough_steps;
    std::ranges::move(own.findings, std::back_inserter(all.findings));
  }
  return all;
}

}  // namespace

SlowJob ReplayJob(const Profile& profile, const Job& job, std::span<Finding> losses) {
  if (job.members.empty()) return ReplayEachAlone(profile, job, losses);
  const int64_t gpu_from_ps = GpuSeenFromPs(profile, job);
  SlowJob result = ReplayFoldedOrNot(profile, job, {gpu_from_ps, INT64_MAX}, losses);
  if (gpu_from_ps == INT64_MIN) return result;
  SlowJob past = ReplayFoldedOrNot(profile, job, {INT64_MIN, gpu_from_ps}, {});
  // The capture shows more of each step, so it has the last word on what is slow in all of them.
  const bool has_last_word = result.steps >= kEnoughSteps;
  std::erase_if(past.findings, [&](const Finding& old) {
    if (has_last_word && old.kind != "slow_steps") return true;
    return std::ranges::any_of(result.findings, [&](const Finding& other) {
      return other.kind == old.kind && other.ranks == old.ranks &&
             (other.cause == old.cause || old.kind != "slow_steps");
    });
  });
  if (!past.findings.empty()) std::ranges::move(past.notes, std::back_inserter(result.notes));
  std::ranges::move(past.findings, std::back_inserter(result.findings));
  if (result.steps < 2)
    std::tie(result.processes, result.has_peers) = std::pair(past.processes, past.has_peers);
  result.steps = std::max(result.steps, past.steps);
  result.with_enough_steps = std::max(result.with_enough_steps, past.with_enough_steps);
  return result;
}

}  // namespace planetrace::report
