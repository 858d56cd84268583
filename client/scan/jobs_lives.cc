#include "client/scan/jobs_lives.h"

#include <map>

#include "absl/strings/str_cat.h"
#include "proto/base/units.h"

namespace planetrace::report {

std::vector<std::vector<int>> SplitIntoLives(const std::vector<ProcessProfile>& processes,
                                             const std::vector<int>& ranks) {
  if (std::ranges::none_of(ranks, [&](int i) { return processes[i].ending != nullptr; })) {
    return {ranks};
  }
  std::vector<int> by_start = ranks;
  std::ranges::stable_sort(by_start, {}, [&](int i) { return processes[i].seen.start_ps; });
  std::vector<std::vector<int>> lives(1);
  // By rank: its latest process, and the number of the life that this is in.
  std::map<int, std::pair<int, size_t>> latest;
  int64_t life_end_ps = INT64_MIN;
  bool repeats_a_rank = false;
  bool has_ended = false;
  for (const int i : by_start) {
    const ProcessProfile& process = processes[i];
    const auto earlier = latest.find(process.rank);
    const bool is_back = earlier != latest.end();
    if (is_back && !AreApart(processes[earlier->second.first], process)) return {ranks};
    repeats_a_rank = repeats_a_rank || is_back;
    // The first rank of a life may be one that the life before did not show.
    const bool follows_all =
        has_ended && process.seen.start_ps > life_end_ps && process.seen.start_ps != INT64_MAX;
    if (follows_all || (is_back && earlier->second.second == lives.size())) {
      lives.emplace_back();
      life_end_ps = INT64_MIN;
      has_ended = false;
    }
    lives.back().push_back(i);
    latest[process.rank] = {i, lives.size()};
    life_end_ps = std::max(life_end_ps, process.seen.end_ps);
    has_ended = has_ended || process.ending != nullptr;
  }
  return repeats_a_rank ? lives : std::vector<std::vector<int>>{ranks};
}

bool AreApart(const ProcessProfile& a, const ProcessProfile& b) {
  return a.seen.ps() > 0 && b.seen.ps() > 0 &&
         (a.seen.end_ps <= b.seen.start_ps || b.seen.end_ps <= a.seen.start_ps);
}

std::string LifeLabel(size_t number) { return absl::StrCat("life ", number); }

bool IsLaterLife(const Job& job) { return !job.label.empty() && job.label != LifeLabel(1); }

void NoteRestarts(Profile& profile) {
  size_t restarts = 0;
  for (size_t i = 0; i < profile.jobs.size(); ++i) {
    const Job& job = profile.jobs[i];
    restarts = IsLaterLife(job) ? restarts + 1 : 0;
    if (restarts == 0 || (i + 1 < profile.jobs.size() && IsLaterLife(profile.jobs[i + 1])))
      continue;
    int64_t start_ps = profile.window.end_ps;
    for (const int k : job.processes) {
      start_ps = std::min(start_ps, profile.processes[k].seen.start_ps);
    }
    profile.notes.push_back(absl::StrCat(
        "The job ", job.name, " was restarted ", Plural(restarts, "time"), ": ", job.label,
        " began ", FormatNanoseconds(profile.SinceOriginNs(start_ps)),
        " into the capture. Each life is judged alone, and the time between counts for nothing."));
  }
}

}  // namespace planetrace::report
