#include "client/replay/lanes.h"

#include <map>

#include "proto/scan/call_pattern.h"

namespace planetrace::report {
namespace {

std::vector<RankStep> RecordedSteps(const ProcessProfile& process) {
  std::vector<RankStep> steps;
  for (const Step& step : process.steps) {
    RankStep own{step};
    own.step = static_cast<int>(&step - process.steps.data());
    own.number = step.number;
    if (!steps.empty()) {
      // Any other jump in the numbers is time that was not recorded.
      const RankStep& before = steps.back();
      const bool starts_epoch =
          step.number <= before.number && !process.is_imported && process.dropped == 0;
      if (step.number == before.number + 1 || starts_epoch || own.start_ps < before.end_ps) {
        own.start_ps = before.end_ps;
      }
    }
    if (own.ps() > 0) steps.push_back(own);
  }
  return steps;
}

// From each end of the process's rarest collective to the next.
std::vector<RankStep> StepsBetweenCollectives(const Profile& profile,
                                              const ProcessProfile& process) {
  const std::vector<int64_t> ends_ps = EndsOfRarestCollective(profile, process);
  std::vector<RankStep> steps;
  for (size_t i = 1; i < ends_ps.size(); ++i) {
    if (ends_ps[i] > ends_ps[i - 1]) steps.push_back({{ends_ps[i - 1], ends_ps[i]}});
  }
  // The pauses between a profiler's windows are known only in all. They are in the longest steps.
  std::ranges::sort(steps, {}, [](const RankStep& step) { return step.ps(); });
  for (int64_t left_ps = process.unrecorded_ps; !steps.empty() && left_ps > 0; steps.pop_back()) {
    left_ps -= steps.back().ps();
  }
  std::ranges::sort(steps, {}, &RankStep::start_ps);
  return steps;
}

// Gives each step the number of the one that runs at the same time in the lane with the most.
void NumberByTime(std::vector<Lane>& lanes) {
  const auto count = [](const Lane& lane) { return lane.steps.size(); };
  const std::vector<RankStep> reference = std::ranges::max_element(lanes, {}, count)->steps;
  for (Lane& lane : lanes) {
    int64_t last = -1;
    for (RankStep& step : lane.steps) {
      const int64_t middle_ps = step.start_ps + step.ps() / 2;
      const auto same = std::ranges::lower_bound(reference, middle_ps, {}, &RankStep::end_ps);
      step.number = last = std::max(last + 1, same - reference.begin());
    }
  }
}

// Steps of one number get one index. A number comes round again when each epoch counts from zero.
void IndexSteps(JobGraph& graph) {
  using Key = std::pair<int, int64_t>;
  std::vector<int64_t> epoch_starts_ps;  // In the lane with the most steps.
  const Lane& longest = *std::ranges::max_element(
      graph.lanes, {}, [](const Lane& lane) { return lane.steps.size(); });
  for (size_t i = 1; i < longest.steps.size(); ++i) {
    if (longest.steps[i].number <= longest.steps[i - 1].number)
      epoch_starts_ps.push_back(longest.steps[i].start_ps);
  }
  const auto for_each_step = [&](auto visit) {
    for (Lane& lane : graph.lanes) {
      if (lane.steps.empty()) continue;
      const int64_t first_ps = lane.steps[0].start_ps + lane.steps[0].ps() / 2;
      auto epoch = static_cast<int>(std::ranges::lower_bound(epoch_starts_ps, first_ps) -
                                    epoch_starts_ps.begin());
      int64_t last = INT64_MIN;
      for (RankStep& step : lane.steps) {
        if (step.number <= std::exchange(last, step.number)) ++epoch;
        visit(Key(epoch, step.number), step);
      }
    }
  };
  std::map<Key, size_t> counts;
  for_each_step([&](const Key& key, const RankStep&) { ++counts[key]; });
  size_t most = 0;
  for (const auto& [key, count] : counts) most = std::max(most, count);
  // At each end of the window are steps that only a few ranks ran whole.
  std::map<Key, int> indexes;
  for (const auto& [key, count] : counts) {
    if (2 * count > most) indexes[key] = graph.step_count++;
  }
  for_each_step([&](const Key& key, RankStep& step) {
    const auto found = indexes.find(key);
    step.index = found == indexes.end() ? kNone : found->second;
  });
  for (Lane& lane : graph.lanes) {
    std::erase_if(lane.steps, [](const RankStep& step) { return step.index == kNone; });
  }
}

// Ranks start up at their own pace. So a job's first step is left out, with those after it that
// are still far slower than the rest.
void DropStartUp(const Profile& profile, std::vector<Lane>& lanes) {
  int64_t first_steady = INT64_MIN;
  for (const Lane& lane : lanes) {
    const ProcessProfile& process = profile.processes[lane.process];
    if (std::ssize(process.steps) < kEnoughSteps || process.steps[0].number >= kEarlySteps)
      continue;
    const double usual_ns = process.step_times.PercentileNs(50);
    size_t count = 1;
    while (count < process.steps.size() / 2 && process.steps[count].number < kEarlySteps &&
           ToNs(process.steps[count].ps()) >= 2 * usual_ns) {
      ++count;
    }
    first_steady = std::max(first_steady, process.steps[count].number);
  }
  for (Lane& lane : lanes) {
    const auto is_steady = [&](const RankStep& step) { return step.number >= first_steady; };
    lane.steps.erase(lane.steps.begin(), std::ranges::find_if(lane.steps, is_steady));
  }
}

}  // namespace

void ChooseLanes(const Profile& profile, const Job& job, const Interval& time, JobGraph& graph) {
  const auto count_members = [&](auto test) {
    return std::ranges::count_if(job.members, [&](int i) { return test(profile.processes[i]); });
  };
  const auto with_steps = count_members([](auto& process) { return !process.steps.empty(); });
  const auto with_calls = count_members([](auto& process) { return !process.collectives.empty(); });
  const bool has_steps = with_steps > 0 && (with_steps > 1 || with_calls < 2);
  for (const int i : job.members) {
    const ProcessProfile& process = profile.processes[i];
    // All the waiting of a rank whose collectives were not recorded would look like work.
    if (with_calls > 0 && process.collectives.empty()) continue;
    Lane lane{i};
    lane.steps = has_steps ? RecordedSteps(process) : StepsBetweenCollectives(profile, process);
    const int64_t until_ps = process.has_more_collectives && !process.collectives.empty()
                                 ? std::min(time.end_ps, process.collectives.back().start_ps)
                                 : time.end_ps;
    std::erase_if(lane.steps, [&](const RankStep& step) {
      return step.start_ps < time.start_ps || step.end_ps > until_ps;
    });
    if (!lane.steps.empty()) graph.lanes.push_back(std::move(lane));
  }
  if (graph.lanes.empty()) return;
  if (!has_steps) NumberByTime(graph.lanes);
  if (has_steps && profile.window.start_ps == 0) DropStartUp(profile, graph.lanes);
  IndexSteps(graph);
  std::erase_if(graph.lanes, [](const Lane& lane) { return lane.steps.empty(); });
  for (int i = 0; i < std::ssize(graph.lanes); ++i) {
    for (RankStep& step : graph.lanes[i].steps) step.lane = i;
  }
  graph.has_unseen_ranks =
      job.world_size > 0 && (!job.is_whole || graph.lanes.size() < job.members.size());
}

}  // namespace planetrace::report
