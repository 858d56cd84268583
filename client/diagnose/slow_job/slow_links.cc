#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/diagnose/bus_bandwidth.h"
#include "client/diagnose/number_text.h"
#include "client/diagnose/slow_job/slow_job.h"
#include "client/diagnose/slow_job/transfer_series.h"

namespace planetrace::report {
namespace {

// A group is slow if its transfers take this much longer than those of like groups, or of its own
// at their best.
constexpr double kMinTimesLikeGroups = 1.5;
constexpr double kMinTimesOwnBest = 2;
constexpr size_t kMinTransfers = 3;
constexpr double kMostTimesLess = 20;
// A slow spell holds at least one in this many of a group's transfers.
constexpr size_t kMostSpells = 16;

struct SlowSeries {
  TransferKind kind;
  const std::vector<int>* lanes = nullptr;
  std::vector<int> meetings;  // Those that are slow.
  size_t count = 0;
  double ns = 0;
  double usual_ns = 0;
  bool is_recent = false;  // It is compared with its own earlier transfers.

  double lost_ns() const { return (ns - usual_ns) * static_cast<double>(count); }
};

// The meetings in long runs that are all far slower than the series at its best.
SlowSeries SlowSpellsOf(const Series& series, size_t steps) {
  // Within one step, transfers that share their link with others are always the slower.
  const size_t min_run =
      std::max({kMinTransfers, series.ns.size() / kMostSpells, 3 * series.ns.size() / (2 * steps)});
  std::vector<double> sorted_ns = series.ns;
  std::ranges::sort(sorted_ns);
  SlowSeries spells{.usual_ns = sorted_ns[sorted_ns.size() / 4], .is_recent = true};
  const auto is_slow = [&](double ns) { return ns >= kMinTimesOwnBest * spells.usual_ns; };
  std::vector<double> slow_ns;
  for (auto end = series.ns.begin(); end != series.ns.end();) {
    const auto first = std::find_if(end, series.ns.end(), is_slow);
    end = std::find_if_not(first, series.ns.end(), is_slow);
    if (static_cast<size_t>(end - first) < min_run) continue;
    slow_ns.insert(slow_ns.end(), first, end);
    for (auto at = first; at != end; ++at)
      spells.meetings.push_back(series.meetings[at - series.ns.begin()]);
  }
  spells.count = spells.meetings.size();
  spells.ns = Median(std::move(slow_ns));
  return spells;
}

// Returns whether any group has enough transfers to be judged.
bool FindSlowSeries(const TransferKind& kind, const SeriesByGroup& groups, size_t steps,
                    std::vector<SlowSeries>& slow, std::set<int>& cleared) {
  std::vector<double> medians_ns;
  for (const auto& [lanes, series] : groups) {
    if (series.count >= kMinTransfers) medians_ns.push_back(Median(series.ns));
  }
  if (medians_ns.empty()) return false;
  std::ranges::sort(medians_ns);
  const double usual_ns = medians_ns[(medians_ns.size() - 1) / 2];
  for (const auto& [lanes, series] : groups) {
    if (series.count < kMinTransfers) continue;
    const double own_ns = Median(series.ns);
    if (own_ns >= kMinTimesLikeGroups * usual_ns) {
      slow.push_back({kind, &lanes, series.meetings, series.count, own_ns, usual_ns});
      continue;
    }
    if (SlowSeries spells = SlowSpellsOf(series, steps); !spells.meetings.empty()) {
      spells.kind = kind;
      spells.lanes = &lanes;
      slow.push_back(std::move(spells));
      continue;
    }
    if (kind.hosts > 1 && groups.size() > 1 && kind.bytes >= kMinHostBytes)
      cleared.insert(lanes.begin(), lanes.end());
  }
  return true;
}

// A ring is as slow as its slowest link, so one slow group does not say which member has it. A rank
// is at fault only if several slow groups have it in common, and it is in no fast one between
// hosts.
std::vector<int> CommonLanes(const std::vector<SlowSeries>& slow, const std::set<int>& cleared) {
  std::vector<int> common = *slow[0].lanes;
  size_t smallest = common.size();
  for (const SlowSeries& series : slow) {
    smallest = std::min(smallest, series.lanes->size());
    std::erase_if(common,
                  [&](int lane) { return !std::ranges::binary_search(*series.lanes, lane); });
  }
  if (common.size() != 1 || smallest == 1 || cleared.contains(common[0])) return {};
  return common;
}

// Ranks are taken to meet once in a step. That meeting is shorter by what the worst lane loses.
void ShortenFoldedSteps(const Mending& mending, const std::vector<SlowSeries>& slow, Times& times) {
  std::map<int, double> lost_ns;  // By lane, in each step.
  double most_ns = 0;
  for (const SlowSeries& series : slow) {
    for (const int lane : *series.lanes) {
      lost_ns[lane] += series.lost_ns() / StepsWithCalls(mending, lane);
      most_ns = std::max(most_ns, lost_ns[lane]);
    }
  }
  for (double& ns : times.transfer_ns) ns = std::max(0.0, ns - most_ns);
}

Finding DescribeSlowLink(const Mending& mending, const std::vector<SlowSeries>& slow,
                         const std::vector<int>& at_fault) {
  const Profile& profile = mending.profile();
  const SlowSeries& worst = slow[0];
  const std::vector<int> members = mending.ProcessesOf(*worst.lanes);
  Finding finding = mending.FindingOnJob(
      "slow_link", absl::StrCat("Transfers among ", NamesOf(profile, members), " are slow"));
  if (!at_fault.empty()) {
    const std::vector<int> processes = mending.ProcessesOf(at_fault);
    finding = FindingAbout(profile, processes, "slow_link");
    finding.summary = SubjectOf(profile, processes) + " has a slow link";
  }
  finding.culprits.clear();  // No code of theirs explains it.
  const std::string& name = profile.names[worst.kind.name];
  const auto text = [&](double ns) {
    const double rate =
        BusBytesPerSecond(name, worst.kind.bytes, static_cast<int>(worst.kind.members), ns);
    return absl::StrCat(TimeText(ns), std::isfinite(rate)
                                          ? absl::StrFormat(" (%.3g GB/s on the bus)", rate / 1e9)
                                          : "");
  };
  finding.evidence.push_back(absl::StrCat(
      "Once all of ", NamesOf(profile, members), " have entered, ", name, " of ",
      FormatBytes(worst.kind.bytes), " takes ", text(worst.ns), ", against ", text(worst.usual_ns),
      worst.is_recent ? " at other times." : " in like groups."));
  std::set<std::vector<int>> groups;
  for (const SlowSeries& series : slow) groups.insert(*series.lanes);
  if (groups.size() > 1) {
    finding.evidence.push_back(
        absl::StrCat(groups.size(), " groups are slow",
                     at_fault.empty() ? "." : ", and it alone is in them all."));
  }
  finding.cause = RootCause::kNetwork;
  finding.advice =
      at_fault.empty()
          ? "Run nccl-tests on each pair of those ranks' hosts, and read their ports' error "
            "counters."
          : "Check that rank's network port, cable and NVLinks for errors or a lowered rate.";
  return finding;
}

}  // namespace

bool FindSlowLinks(Mending& mending, std::vector<Finding>& findings) {
  const JobGraph& graph = mending.graph();
  // The wait for a rank that nobody captured would pass for a transfer.
  if (graph.has_unseen_ranks) return false;
  if (graph.is_folded && graph.basis != JobGraph::Basis::kWaits) return false;
  const std::map<TransferKind, SeriesByGroup> kinds = SortTransfers(mending);
  std::vector<SlowSeries> slow;
  std::set<int> cleared;
  bool has_judged = false;
  for (const auto& [kind, groups] : kinds)
    has_judged |= FindSlowSeries(kind, groups, graph.step_count, slow, cleared);
  if (slow.empty()) return has_judged;
  std::ranges::stable_sort(slow, std::greater(), &SlowSeries::lost_ns);
  // The noise of some tiny transfer must not help to pick a culprit.
  const double least_ns = slow[0].lost_ns() / kMostTimesLess;
  std::erase_if(slow, [&](const SlowSeries& series) { return series.lost_ns() < least_ns; });
  Mending::Trial trial = mending.Try([&](Times& times) {
    if (graph.is_folded) return ShortenFoldedSteps(mending, slow, times);
    for (const SlowSeries& series : slow) {
      for (const int meeting : series.meetings) {
        for (const int call : graph.meetings[meeting].calls)
          times.transfer_ns[call] *= series.usual_ns / series.ns;
      }
    }
  });
  if (trial.gain < kMinGain) return true;
  Finding finding = DescribeSlowLink(mending, slow, CommonLanes(slow, cleared));
  SetSpeedup(trial.speedup, finding);
  findings.push_back(std::move(finding));
  mending.Keep(std::move(trial));
  return true;
}

}  // namespace planetrace::report
