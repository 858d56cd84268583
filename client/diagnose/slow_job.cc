#include "client/diagnose/slow_job.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "client/diagnose/number_text.h"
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
  if (graph.basis != JobGraph::Basis::kMeetings || graph.has_unseen_ranks) return;
  const double share = finding.cost;
  SetSpeedup(mending.Try([](Times& times) { std::ranges::fill(times.transfer_ns, 0); }).speedup,
             finding);
  finding.evidence.push_back(absl::StrCat(
      "Transfers cost ", PercentText(finding.cost),
      " of the step time, and the gain is theirs. The rest is waiting for other ranks."));
  if (2 * finding.cost >= share) return;
  finding.cause = RootCause::kUnknown;
  finding.advice = graph.roles.size() > 1 ? "Stages wait while the pipeline fills and drains: use "
                                            "more microbatches, or an interleaved schedule."
                                          : "See --view stragglers for who comes last.";
}

void AddSpeedups(const Mending& mending, std::span<Finding> losses) {
  for (Finding& finding : losses) {
    if (finding.kind == "exposed_communication") SplitCommunication(mending, finding);
    const bool is_loading = finding.kind == "data_loading";
    if (!is_loading && finding.kind != "recompilation") continue;
    bool has_parts = false;
    const auto ns_of = [&](const RankStep& step) {
      const analysis::StepParts parts = mending.PartsOf(step);
      const double ns = ToNs(is_loading ? parts.loading_ps : parts.compilation_ps);
      has_parts = has_parts || ns > 0;
      return ns;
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
    std::ranges::move(own.findings, std::back_inserter(all.findings));
  }
  return all;
}

}  // namespace

std::vector<Wait> WaitsBehind(const Mending& mending, std::span<const int> lanes) {
  constexpr size_t kMaxLevels = 4;
  const JobGraph& graph = mending.graph();
  struct Waiting {
    int64_t ps = 0;
    NameId name = kNoName;
  };
  std::vector<absl::flat_hash_map<int, Waiting>> waits(graph.lanes.size());  // By the awaited lane.
  std::vector<int64_t> counted_ps(graph.lanes.size());
  for (const Call& call : graph.calls) {
    if (call.meeting == kNone || call.wait_ps == 0 || call.is_hidden) continue;
    const int last = graph.calls[graph.meetings[call.meeting].calls[call.awaited - 1]].lane;
    const int64_t start_ps = call.end_ps - call.blocked_ps;
    // A send and a receive that wait side by side count once.
    const int64_t from_ps =
        call.event->name == kNoName
            ? start_ps
            : std::max(start_ps, std::exchange(counted_ps[call.lane], call.end_ps));
    const int64_t ps = std::min(call.event->start_ps + call.wait_ps, call.end_ps) - from_ps;
    if (ps <= 0) continue;
    Waiting& waiting = waits[call.lane][last];
    if (ps > waiting.ps) waiting.name = call.event->name;
    waiting.ps += ps;
  }
  std::vector<size_t> levels(graph.lanes.size(), SIZE_MAX);
  std::vector<int> awaited(lanes.begin(), lanes.end());
  for (const int lane : lanes) levels[lane] = 0;
  std::vector<Wait> arrows;
  while (arrows.size() < kMaxLevels) {
    std::vector<int> waiting;
    Waiting longest;
    double sum_ns = 0;
    for (int lane = 0; lane < std::ssize(graph.lanes); ++lane) {
      if (levels[lane] != SIZE_MAX) continue;
      int64_t for_level_ps = 0;
      int64_t all_ps = 0;
      for (const auto& [last, wait] : waits[lane]) {
        all_ps += wait.ps;
        if (levels[last] != arrows.size()) continue;
        for_level_ps += wait.ps;
        if (wait.ps > longest.ps) longest = wait;
      }
      if (for_level_ps * 4 <= all_ps) continue;
      waiting.push_back(lane);
      sum_ns += ToNs(for_level_ps);
    }
    if (waiting.empty()) break;
    arrows.push_back({mending.ProcessesOf(waiting), mending.ProcessesOf(awaited),
                      longest.name == kNoName ? "a call that was not recorded"
                                              : mending.profile().names[longest.name],
                      sum_ns / static_cast<double>(waiting.size())});
    for (const int lane : waiting) levels[lane] = arrows.size();
    awaited = std::move(waiting);
  }
  return arrows;
}

SlowJob ReplayJob(const Profile& profile, const Job& job, std::span<Finding> losses) {
  if (job.members.empty()) return ReplayEachAlone(profile, job, losses);
  SlowJob result;
  const int64_t gpu_from_ps = GpuSeenFromPs(profile, job);
  if (gpu_from_ps != INT64_MIN) {
    const JobGraph past = BuildJobGraph(profile, job, {INT64_MIN, gpu_from_ps});
    if (!past.lanes.empty()) {
      Mending mending(profile, job, past);
      FindSlowSteps(mending, result.findings);
    }
  }
  const JobGraph graph = BuildJobGraph(profile, job, {gpu_from_ps, INT64_MAX});
  if (graph.lanes.empty()) return result;
  result.processes = graph.lanes.size();
  result.steps = graph.step_count;
  result.has_peers = graph.roles.size() < graph.lanes.size();
  Mending mending(profile, job, graph);
  AddSpeedups(mending, losses);
  FindSlowRanks(mending, result.findings);
  result.sees_links = FindSlowLinks(mending, result.findings);
  FindSlowSteps(mending, result.findings);
  FindUnevenWork(mending, result.findings);
  FindUnevenStages(mending, result.findings);
  NoteDoubts(job, graph, result);
  return result;
}

}  // namespace planetrace::report
