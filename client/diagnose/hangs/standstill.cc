#include "client/diagnose/hangs/standstill.h"

#include "absl/container/flat_hash_set.h"

namespace planetrace::report::hang {
namespace {

// Whether the thread is in none of the functions that its steps call, but in the loop around them
// or further out. A wait there is the job's own choice.
bool IsOutsideSteps(const Profile& profile, const ProcessProfile& process, const Place& place) {
  const NameId function = place.frames[TellingFrameOf(profile, place)].name;
  const Interval steps{process.steps.front().start_ps, process.steps.back().end_ps};
  for (const ThreadTimeline& thread : process.threads) {
    for (const SampleRow& row : thread.rows) {
      if (!thread.drives_job || row.OverlapPs(steps.start_ps, steps.end_ps) < row.ps()) continue;
      StackId at = row.key.stack;
      while (at != kNoStack && profile.samples[at].name != function)
        at = profile.samples[at].caller;
      if (at == kNoStack) return false;
    }
  }
  return true;
}

// Outermost first. They are the Python functions, if the stack has any.
std::vector<NameId> FunctionsOnStack(const SampledStacks& stacks, StackId stack) {
  std::vector<NameId> functions;
  for (StackId at = stack; at != kNoStack; at = stacks[at].caller) {
    if (!stacks[at].is_native || !stacks[stack].has_python) functions.push_back(stacks[at].name);
  }
  std::ranges::reverse(functions);
  return functions;
}

// The innermost function that the thread never left during `steps`, or kNoName.
NameId LoopFunctionOf(const SampledStacks& stacks, const ThreadTimeline& thread,
                      const Interval& steps) {
  absl::flat_hash_set<uint64_t> seen;
  std::vector<NameId> common;
  for (const SampleRow& row : thread.rows) {
    if (row.key.stack == kNoStack || row.OverlapPs(steps.start_ps, steps.end_ps) < row.ps() ||
        !seen.insert(stacks[row.key.stack].functions).second) {
      continue;
    }
    const std::vector<NameId> functions = FunctionsOnStack(stacks, row.key.stack);
    if (seen.size() == 1) common = functions;
    common.erase(std::ranges::mismatch(common, functions).in1, common.end());
  }
  // Where all samples are in one function, that is more likely the step than the loop.
  if (seen.size() == 1 && common.size() > 1) common.pop_back();
  return common.empty() ? kNoName : common.back();
}

// Whether the function with the loop has returned, as when a job uploads its model after training.
bool HasLeftLoop(const Profile& profile, const ProcessProfile& process, const Place& place) {
  const Interval steps{process.steps.front().start_ps, process.steps.back().end_ps};
  bool knows_loop = false;
  for (const ThreadTimeline& thread : process.threads) {
    const NameId loop =
        thread.drives_job ? LoopFunctionOf(profile.samples, thread, steps) : kNoName;
    if (loop == kNoName) continue;
    if (std::ranges::count(place.frames, loop, &Place::Frame::name) > 0) return false;
    knows_loop = true;
  }
  return knows_loop;
}

// Whether another thread of the process, or one of its workers, gets on with something.
bool HasBusyHelper(const Profile& profile, const Job& job, const ProcessProfile& process,
                   int64_t now_ps) {
  const auto is_busy = [&](const ThreadTimeline& thread) {
    // The workers of an earlier epoch were busy too when they were last seen.
    if (thread.rows.empty() || thread.rows.back().end_ps < now_ps - kSecondPs) return false;
    const Place place = PlaceOfThread(profile, thread, {profile.window.start_ps, now_ps});
    return place.is_moving || (place.is_sampled && !place.IsBlocked());
  };
  return std::ranges::any_of(ProcessesOfRank(profile, job, process.rank), [&](int i) {
    if (std::ranges::none_of(profile.processes[i].threads, is_busy)) return false;
    profile.NeedDetailOf(i);  // This delays a finding, so thinned rows must not decide it.
    return true;
  });
}

}  // namespace

bool StandsStill(const Profile& profile, const Job& job, const Standing& standing,
                 const Member& member) {
  const ProcessProfile& process = profile.processes[member.process];
  const Place& place = member.place;
  const Patience& patience = standing.patience;
  // A training loop that waits on a queue lacks its next batch. Any other loop may lack requests.
  const bool trains = process.step_origin == analysis::StepOrigin::kOptimizer;
  const bool awaits_requests = AwaitsRequests(profile, place);
  if (member.still_ps < patience.ps || place.frames.empty() || member.silent_ps > 0 ||
      process.is_imported || (process.has_more_steps && !LastStepEndPs(process)) ||
      (awaits_requests && !trains) || IsCompiling(profile, place) || IsAtWork(profile, place)) {
    return false;
  }
  static const LazyRE2 kRests = {R"(/threading\.py:\d+ \S*(wait|join|_shutdown)$)"};
  const bool is_locked = SystemCallOf(profile, place) == "futex" && !place.MayWait() &&
                         (awaits_requests || !HasFrame(profile, place, *kRests));
  const bool is_held = is_locked || IsInLoader(profile, place) ||
                       place.state.activity == ThreadActivity::kWaitingForGil;
  if (process.steps.empty()) {
    // The capture lies inside one step, and nothing says how long a step takes.
    return process.cut_step_ps > 0 && is_held && place.stay_ps >= patience.ps &&
           !HasBusyHelper(profile, job, process, standing.now_ps);
  }
  // A loader's workers need a while for the first batch of an epoch, as may a thread with a lock.
  if ((is_locked || IsInLoader(profile, place)) && member.still_ps < patience.ForWork() &&
      HasBusyHelper(profile, job, process, standing.now_ps)) {
    return false;
  }
  // A loader looks up from its wait now and then, which ends a stay.
  if (is_held || place.MayWait()) return place.stay_ps >= patience.ps / 2;
  if (awaits_requests) return false;  // As a notebook does after its last cell.
  if (HasLeftLoop(profile, process, place)) return false;
  if (!place.IsBlocked()) return place.stay_ps >= patience.ForWork();
  return place.stay_ps >= patience.ps && !IsOutsideSteps(profile, process, place);
}

}  // namespace planetrace::report::hang
