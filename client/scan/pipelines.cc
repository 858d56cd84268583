#include "client/scan/pipelines.h"

#include <cmath>

#include "client/scan/matching.h"
#include "proto/scan/call_pattern.h"

namespace planetrace::report {
namespace {

// With less of the step time than this in sends and receives, they do not shape the job.
constexpr double kMinTransferShare = 0.05;

// One process's sends and receives, in the steps that have any.
struct Transfers {
  int process = 0;
  std::vector<const Collective*> all;
  double per_step = 0;
  double spacing_ps = 0;     // The step time for each.
  double first_stay_ps = 0;  // The usual length of a step's first, and of its last.
  double last_stay_ps = 0;
  NameId first_name = kNoName;
};

Transfers TransfersOf(Profile& profile, int index) {
  const ProcessProfile& process = profile.processes[index];
  Transfers transfers{index};
  for (const Collective& item : process.collectives) {
    if (profile.names.TraitsOf(item.name).is_point_to_point) transfers.all.push_back(&item);
  }
  std::vector<double> counts;
  std::vector<double> first_stays;
  std::vector<double> last_stays;
  const auto first_from = [&](int64_t time_ps) {
    return std::partition_point(transfers.all.begin(), transfers.all.end(),
                                [&](const Collective* item) { return item->start_ps < time_ps; });
  };
  const std::vector<int64_t> ends_ps = IterationEnds(profile, process);
  for (size_t i = 1; i < ends_ps.size(); ++i) {
    const auto begin = first_from(ends_ps[i - 1]);
    const auto end = first_from(ends_ps[i]);
    if (begin == end) continue;
    counts.push_back(static_cast<double>(end - begin));
    first_stays.push_back(static_cast<double>((*begin)->ps()));
    last_stays.push_back(static_cast<double>((*(end - 1))->ps()));
    transfers.first_name = (*begin)->name;
  }
  transfers.per_step = Median(std::move(counts));
  transfers.spacing_ps = static_cast<double>(ends_ps.back() - ends_ps.front()) /
                         static_cast<double>(ends_ps.size() - 1) / transfers.per_step;
  transfers.first_stay_ps = Median(std::move(first_stays));
  transfers.last_stay_ps = Median(std::move(last_stays));
  return transfers;
}

bool AllMakeTheSame(const std::vector<Transfers>& ranks) {
  constexpr double kTolerance = 0.2;
  return std::all_of(ranks.begin(), ranks.end(), [&](const Transfers& rank) {
    return rank.per_step > 0 && rank.first_name == ranks[0].first_name &&
           std::abs(rank.per_step - ranks[0].per_step) <= kTolerance * rank.per_step;
  });
}

// Whether most transfers end at about the same time as one of another rank.
bool FinishTogether(const Profile& profile, const std::vector<Transfers>& ranks) {
  std::vector<std::pair<const Collective*, const Transfers*>> all;
  for (const Transfers& rank : ranks) {
    for (const Collective* item : rank.all) all.emplace_back(item, &rank);
  }
  std::sort(all.begin(), all.end(),
            [](auto& a, auto& b) { return a.first->end_ps < b.first->end_ps; });
  const auto ends_with = [&](size_t i, size_t j) {
    const auto [item, rank] = all[i];
    const auto [other_item, other_rank] = all[j];
    const int64_t bound_ps = ClockBoundPs(profile, rank->process, other_rank->process);
    const auto apart_ps =
        static_cast<double>(std::abs(item->end_ps - other_item->end_ps) - bound_ps);
    return rank != other_rank &&
           apart_ps <= std::max(rank->spacing_ps / 20, static_cast<double>(item->ps()) / 10);
  };
  size_t together = 0;
  for (size_t i = 0; i < all.size(); ++i) {
    if ((i > 0 && ends_with(i, i - 1)) || (i + 1 < all.size() && ends_with(i, i + 1))) ++together;
  }
  return 2 * together > all.size();
}

bool FillsAndDrains(const std::vector<Transfers>& ranks) {
  const auto [early, late] = std::minmax_element(ranks.begin(), ranks.end(), [](auto& a, auto& b) {
    return a.first_stay_ps < b.first_stay_ps;
  });
  const double min_wait_ps = early->spacing_ps / 10;
  return late->first_stay_ps - early->first_stay_ps > min_wait_ps &&
         early->last_stay_ps - late->last_stay_ps > min_wait_ps;
}

// The lists of such ranks may hold too little of a step to show anything.
bool FoldedTransfersDiffer(const Profile& profile, const Job& job) {
  std::vector<Transfers> ranks;
  for (const int i : job.members) {
    const std::optional<Folding>& folding = profile.processes[i].folding;
    if (!folding || folding->habits.transfers_in_step == 0) continue;
    ranks.push_back({.per_step = static_cast<double>(folding->habits.transfers_in_step),
                     .first_name = folding->habits.first_transfer});
  }
  return !AllMakeTheSame(ranks);
}

}  // namespace

void InterpretTransfers(Profile& profile, Job& job) {
  job.is_pipeline = FoldedTransfersDiffer(profile, job);
  if (job.is_pipeline) return;
  std::vector<Transfers> ranks;
  SumPs transfers_ps = 0;
  SumPs steps_ps = 0;
  for (const int i : job.members) {
    const ProcessProfile& process = profile.processes[i];
    const int64_t from_ps = process.folding ? process.folding->until_ps : INT64_MIN;
    if (process.steps.empty() || process.steps.back().start_ps < from_ps) continue;
    for (const Collective* item : ranks.emplace_back(TransfersOf(profile, i)).all) {
      transfers_ps += item->ps();
    }
    for (const Step& step : process.steps) steps_ps += step.OverlapPs(from_ps, INT64_MAX);
  }
  if (steps_ps == 0 || ToNs(transfers_ps) < kMinTransferShare * ToNs(steps_ps)) return;
  job.is_pipeline =
      !AllMakeTheSame(ranks) || !FinishTogether(profile, ranks) || FillsAndDrains(ranks);
  if (job.is_pipeline) return;
  const NameId all_to_all = profile.names.Intern(analysis::kAllToAll);
  for (const int i : job.members) {
    for (Collective& item : profile.processes[i].collectives) {
      if (!profile.names.TraitsOf(item.name).is_point_to_point) continue;
      item.name = all_to_all;
      item.sequence = Collective::kNoSequence;  // Each pair of ranks counts its own transfers.
    }
  }
}

}  // namespace planetrace::report
