#include "client/diagnose/explain/comparison.h"

#include <map>

namespace planetrace::report::explain {
namespace {

constexpr size_t kMaxPeersMeasured = 7;

// The time from a process's first step to its last, without start-up, as far as its lists go.
Interval TrainingOf(const ProcessProfile& process) {
  Interval time = process.seen;
  if (!process.steps.empty()) {
    const size_t first = process.first_step_is_start_up && process.steps.size() > 1 ? 1 : 0;
    time = {process.steps[first].start_ps, process.steps.back().end_ps};
  } else if (process.collectives.size() >= kEnoughSteps) {
    time = {process.collectives.front().end_ps, process.collectives.back().end_ps};
  }
  // Beyond its last known collective, a wait for other ranks could pass for work.
  if (process.has_more_collectives && !process.collectives.empty()) {
    time.end_ps = std::min(time.end_ps, process.collectives.back().end_ps);
  }
  time.end_ps = std::max(time.end_ps, time.start_ps);
  return time;
}

// `windows` must be in order, and apart. A step belongs to the window that holds its middle.
Excerpt ExcerptOf(const Profile& profile, int index, std::vector<Interval> windows) {
  profile.NeedDetailOf(index);
  Excerpt excerpt{.process = index, .windows = std::move(windows)};
  auto window = excerpt.windows.begin();
  for (const Step& step : profile.processes[index].steps) {
    const int64_t middle_ps = step.start_ps + step.ps() / 2;
    while (window != excerpt.windows.end() && window->end_ps <= middle_ps) ++window;
    if (window == excerpt.windows.end()) break;
    if (middle_ps < window->start_ps) continue;
    ++excerpt.steps;
    excerpt.parts += step.parts;
  }
  return excerpt;
}

Excerpt WholeTrainingOf(const Profile& profile, int index) {
  const ProcessProfile& process = profile.processes[index];
  Excerpt excerpt = ExcerptOf(profile, index, {TrainingOf(process)});
  // This also has the loading between marked steps, and that of other tools' traces.
  if (process.step_times.count() == std::ssize(process.steps) && !process.has_more_collectives) {
    excerpt.parts.loading_ps = std::max(excerpt.parts.loading_ps, process.in_training.loader_ps);
  }
  return excerpt;
}

void ScaleTo(const Excerpt& own, Excerpt& usual) {
  usual.per_time = usual.ns() > 0 ? own.ns() / usual.ns() : 0;
  usual.per_step = own.steps > 0 && usual.steps > 0 ? own.steps / usual.steps : usual.per_time;
}

std::vector<Interval> UnionOf(std::vector<Interval> times) {
  std::ranges::sort(times, {}, &Interval::start_ps);
  std::vector<Interval> joined;
  for (const Interval& time : times) {
    if (joined.empty() || time.start_ps > joined.back().end_ps) joined.push_back(time);
    joined.back().end_ps = std::max(joined.back().end_ps, time.end_ps);
  }
  return joined;
}

std::vector<Interval> Without(Interval whole, const std::vector<Interval>& holes) {
  std::vector<Interval> rest;
  for (const Interval& hole : holes) {
    const Interval before{whole.start_ps, std::min(hole.start_ps, whole.end_ps)};
    if (before.ps() > 0) rest.push_back(before);
    whole.start_ps = std::max(whole.start_ps, hole.end_ps);
  }
  if (whole.ps() > 0) rest.push_back(whole);
  return rest;
}

}  // namespace

double Excerpt::ns() const {
  double sum = 0;
  for (const Interval& window : windows) sum += ToNs(window.ps());
  return sum;
}

Comparison CompareWithPeers(const Profile& profile, int process, const std::vector<int>& peers) {
  Comparison comparison{.own = {WholeTrainingOf(profile, process)}};
  const size_t count = std::min(peers.size(), kMaxPeersMeasured);
  for (size_t i = 0; i < count; ++i) {
    const int peer = peers[i * peers.size() / count];
    if (peer == process) continue;
    Excerpt usual = WholeTrainingOf(profile, peer);
    ScaleTo(comparison.own[0], usual);
    comparison.usual.push_back({std::move(usual)});
  }
  return comparison;
}

Comparison CompareWithOtherSteps(const Profile& profile, std::span<const Stall> stalls) {
  std::map<int, std::vector<Interval>> by_process;
  for (const Stall& stall : stalls) {
    if (stall.ps() > 0) by_process[stall.process].push_back(stall);
  }
  Comparison comparison;
  comparison.usual.emplace_back();
  for (auto& [index, times] : by_process) {
    Excerpt own = ExcerptOf(profile, index, UnionOf(std::move(times)));
    Excerpt usual =
        ExcerptOf(profile, index, Without(TrainingOf(profile.processes[index]), own.windows));
    ScaleTo(own, usual);
    comparison.own.push_back(std::move(own));
    comparison.usual[0].push_back(std::move(usual));
  }
  return comparison;
}

}  // namespace planetrace::report::explain
