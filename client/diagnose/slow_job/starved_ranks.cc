// A rank can hold up the others without working longer. Its collectives are moved along by native
// threads, such as gloo's loop or NCCL's proxy, and while those lack a core every member's transfer
// stands still.
#include <cmath>

#include "absl/strings/str_cat.h"
#include "client/diagnose/number_text.h"
#include "client/diagnose/slow_job/slow_job.h"

namespace planetrace::report {
namespace {

// They must wait this many times as long as any other rank's, and this many standard errors of the
// samples longer than most ranks'.
constexpr double kMinTimesNextWorst = 1.4;
constexpr double kMinTimesMedian = 1.75;
constexpr double kMinStandardErrors = 3;
// Some of a transfer is always left.
constexpr double kMaxStarvedShare = 0.8;

struct Starving {
  int lane = 0;
  double transfer_ns = 0;
  double starved_ns = 0;  // Of its native threads, during those transfers.
};

Starving StarvingOf(const Mending& mending, int lane) {
  const JobGraph& graph = mending.graph();
  std::vector<Interval> transfers;
  Starving result{lane};
  for (const Call& call : CallsOfLane(graph.RecordedCalls(), lane)) {
    const int64_t from_ps = std::max(call.event->start_ps + call.wait_ps,
                                     transfers.empty() ? 0 : transfers.back().end_ps);
    if (call.meeting == kNone || call.is_hidden || from_ps >= call.end_ps) continue;
    result.transfer_ns += ToNs(transfers.emplace_back(Interval{from_ps, call.end_ps}).ps());
  }
  const Profile& profile = mending.profile();
  for (const ThreadTimeline& thread : profile.processes[graph.lanes[lane].process].threads) {
    for (const SampleRow& row : thread.rows) {
      if (thread.drives_job || row.key.activity != ThreadActivity::kWaitingForCore ||
          profile.samples[row.key.stack].has_python) {
        continue;
      }
      // A sample stands for the time around it, which is often longer than a transfer.
      const auto transfer =
          std::ranges::upper_bound(transfers, row.start_ps, {}, &Interval::end_ps);
      if (transfer != transfers.end() && transfer->start_ps < row.end_ps)
        result.starved_ns += ToNs(row.ps());
    }
  }
  return result;
}

}  // namespace

void FindStarvedRank(Mending& mending, std::vector<Finding>& findings) {
  const JobGraph& graph = mending.graph();
  if (graph.basis != JobGraph::Basis::kMeetings || graph.has_unseen_ranks) return;
  std::vector<Starving> lanes;
  lanes.reserve(graph.lanes.size());
  for (int i = 0; i < std::ssize(graph.lanes); ++i) lanes.push_back(StarvingOf(mending, i));
  std::ranges::sort(lanes, std::greater(), &Starving::starved_ns);
  const Profile& profile = mending.profile();
  const Starving& worst = lanes[0];
  const int process = graph.lanes[worst.lane].process;
  const double usual_ns = lanes[(lanes.size() + 1) / 2].starved_ns;
  const double excess_ns = worst.starved_ns - usual_ns;
  const double error_ns =
      std::sqrt((worst.starved_ns + usual_ns) * profile.processes[process].sample_period_ns);
  const auto is_sampled = [&](const Lane& lane) {
    return profile.processes[lane.process].samples > 0;
  };
  if (worst.starved_ns <
          std::max(kMinTimesNextWorst * lanes[1].starved_ns, kMinTimesMedian * usual_ns) ||
      excess_ns <= kMinStandardErrors * error_ns || !std::ranges::all_of(graph.lanes, is_sampled)) {
    return;
  }
  // A thinned row stands for seconds, on the word of one sample.
  if (profile.processes[process].is_summary) return profile.NeedDetailOf(process);
  const double share =
      std::min(kMaxStarvedShare, excess_ns / std::max(worst.transfer_ns, worst.starved_ns));
  Mending::Trial trial = mending.Try([&](Times& times) {
    for (const Call& call : graph.calls) {
      if (call.lane != worst.lane || call.meeting == kNone) continue;
      for (const int member : graph.meetings[call.meeting].calls)
        times.transfer_ns[member] *= 1 - share;
    }
  });
  const std::string evidence = absl::StrCat(
      "While its collectives are under way, its native threads wait about ",
      TimeText(worst.starved_ns), " for a core, against ", TimeText(usual_ns), " on the others.");
  // If its own work lacks a core too, that is the same fault.
  if (findings.size() == 1 && findings[0].cause == RootCause::kCpuContention &&
      findings[0].culprits == std::vector{process}) {
    findings[0].evidence.push_back(evidence);
    SetSpeedup(findings[0].speedup.value_or(1) * trial.gain, findings[0]);
    return mending.Keep(std::move(trial));
  }
  if (!findings.empty() || trial.gain < kMinGain) return;
  Finding finding = FindingAbout(profile, {process}, "straggler");
  finding.summary = SubjectOf(profile, {process}) + " holds up the others, for lack of a core";
  finding.evidence = {
      evidence,
      "A transfer stands still for all members while one of them does not move it along."};
  finding.cause = RootCause::kCpuContention;
  finding.advice =
      "Find what else runs on its cores, and give it cores of its own or a higher CPU limit.";
  SetSpeedup(trial.speedup, finding);
  findings.push_back(std::move(finding));
  mending.Keep(std::move(trial));
}

}  // namespace planetrace::report
