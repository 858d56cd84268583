#include "client/diagnose/explain/function_excess.h"

#include <cmath>
#include <map>

#include "absl/container/flat_hash_set.h"

namespace planetrace::report::explain {
namespace {

constexpr double kMostOfExcess = 0.6;
constexpr double kLoopShare = 0.9;  // A function that is on the stack this often is the loop.
constexpr double kMinNativeShare = 0.15;
constexpr size_t kMaxNativeNamed = 2;
constexpr size_t kMaxFramesWalked = 512;
// The same code may take this much longer by chance. It may take half as long again if it runs on
// a crowded machine, whose cores share their caches and clocks, or if nothing else shows the pace.
constexpr double kChanceRatio = 1.1;
constexpr double kCrowdedRatio = 1.5;
constexpr double kCrowdedShare = 0.2;  // Of the time that it is ready to run, it has no core.
constexpr double kMinRestShare = 0.1;  // Of the usual running time, for the rest to show the pace.
constexpr double kPaceErrors = 2;      // Standard errors.

struct FunctionTimes {
  StateTimes times;
  double depth_ns = 0;  // The sum of its depth in each stack, times the work there.
};
using Functions = absl::flat_hash_map<NameId, FunctionTimes>;

// The frames by which stacks are compared, innermost first. Those are the Python ones if there are
// any, since whether a sample has native frames depends on the host and on the thread's state.
std::vector<StackId> ComparedFrames(const SampledStacks& stacks, StackId stack) {
  std::vector<StackId> frames;
  const bool has_python = stacks[stack].has_python;
  for (; stack != kNoStack && frames.size() < kMaxFramesWalked; stack = stacks[stack].caller) {
    if (!has_python || !stacks[stack].is_native) frames.push_back(stack);
  }
  return frames;
}

Functions FunctionsOf(const SampledStacks& stacks, const TimeSpent& spent) {
  Functions functions;
  absl::flat_hash_set<NameId> seen;  // A function that calls itself counts once.
  for (const auto& [stack, times] : spent.stacks) {
    const std::vector<StackId> frames = ComparedFrames(stacks, stack);
    seen.clear();
    for (size_t i = 0; i < frames.size(); ++i) {
      if (!seen.insert(stacks[frames[i]].name).second) continue;
      FunctionTimes& function = functions[stacks[frames[i]].name];
      function.times.Add(times);
      function.depth_ns += static_cast<double>(frames.size() - i) * times.work_ns();
    }
  }
  return functions;
}

// The innermost frame of `function` in the stack, or kNoStack.
StackId FrameOf(const SampledStacks& stacks, StackId stack, NameId function) {
  for (const StackId frame : ComparedFrames(stacks, stack)) {
    if (stacks[frame].name == function) return frame;
  }
  return kNoStack;
}

template <typename Key>
std::pair<Key, double> LargestOf(const std::map<Key, double>& amounts) {
  std::pair<Key, double> largest{};
  for (const auto& entry : amounts) {
    if (entry.second > largest.second) largest = entry;
  }
  return largest;
}

// The innermost native frame below the Python ones, outside the C library and the interpreter.
NameId NativeCalleeOf(StackTraits& traits, StackId stack) {
  const SampledStacks& stacks = traits.profile().samples;
  for (; stacks[stack].is_native && stacks[stack].has_python; stack = stacks[stack].caller) {
    if (traits.OwnerOf(stacks[stack].name) == Owner::kNative) return stacks[stack].name;
  }
  return kNoName;
}

// The busiest function of each library that has a good part of the excess.
std::vector<std::string> BusiestOfEachLibrary(const Names& names,
                                              const std::map<NameId, double>& native,
                                              double excess_ns) {
  std::map<absl::string_view, double> libraries;
  std::map<absl::string_view, std::map<NameId, double>> functions;
  for (const auto& [name, ns] : native) {
    const absl::string_view library = SplitNativeName(names[name]).library;
    libraries[library] += ns;
    functions[library][name] = ns;
  }
  std::vector<std::string> busiest;
  while (busiest.size() < kMaxNativeNamed) {
    const auto [library, ns] = LargestOf(libraries);
    if (ns < kMinNativeShare * excess_ns) break;
    busiest.push_back(names[LargestOf(functions[library]).first]);
    libraries.erase(library);
  }
  return busiest;
}

// Fills in where in the function the excess is.
void Locate(StackTraits& traits, const Contrast& contrast, FunctionExcess& found) {
  const SampledStacks& stacks = traits.profile().samples;
  std::map<int, double> lines;
  std::map<StackId, double> leaves;
  std::map<NameId, double> native;
  const auto add = [&](const TimeSpent& spent, double weight) {
    for (const auto& [stack, times] : spent.stacks) {
      const StackId frame = FrameOf(stacks, stack, found.function);
      if (frame == kNoStack) continue;
      const double ns = weight * times.work_ns();
      lines[stacks[frame].line] += ns;
      leaves[stack] += ns;
      if (const NameId callee = NativeCalleeOf(traits, stack)) native[callee] += ns;
    }
  };
  add(contrast.own, 1);
  for (const TimeSpent& usual : contrast.usual) {
    add(usual, -1 / static_cast<double>(contrast.usual.size()));
  }
  const double excess_ns = found.times.work_excess_ns();
  if (const auto [line, ns] = LargestOf(lines); ns >= kMostOfExcess * excess_ns) found.line = line;
  found.stack = LargestOf(leaves).first;
  found.native = BusiestOfEachLibrary(traits.profile().names, native, excess_ns);

  const auto largest_within =
      [&]<typename Key>(const absl::btree_map<std::pair<StackId, Key>, double>& all) {
        std::map<Key, double> amounts;
        for (const auto& [key, ns] : all) {
          if (FrameOf(stacks, key.first, found.function) != kNoStack) amounts[key.second] += ns;
        }
        return LargestOf(amounts).first;
      };
  found.system_call = traits.profile().names[largest_within(contrast.own.system_calls)];
  found.thread = largest_within(contrast.own.thread_names);
  for (const State state :
       {State::kSleep, State::kLock, State::kIo, State::kNetwork, State::kMemory}) {
    if (found.times.Excess(state) > found.times.Excess(found.state)) found.state = state;
  }
}

bool IsLoop(const Difference& function, const Difference& total) {
  return total.usual.all_ns() > 0 && function.usual.all_ns() >= kLoopShare * total.usual.all_ns();
}

// The times of the line that has most of the function's excess.
Difference TimesOfLine(const SampledStacks& stacks, const Contrast& contrast,
                       const FunctionExcess& found) {
  const auto times_in = [&](const TimeSpent& spent) {
    StateTimes sum;
    for (const auto& [stack, times] : spent.stacks) {
      const StackId frame = FrameOf(stacks, stack, found.function);
      if (frame != kNoStack && stacks[frame].line == found.line) sum.Add(times);
    }
    return sum;
  };
  std::vector<StateTimes> usual;
  usual.reserve(contrast.usual.size());
  for (const TimeSpent& spent : contrast.usual) usual.push_back(times_in(spent));
  return {times_in(contrast.own), MedianOf(usual)};
}

// Whether the excess is in the function's own lines, or in the standard library below them.
bool IsInline(StackTraits& traits, const FunctionExcess& found) {
  const SampledStacks& stacks = traits.profile().samples;
  for (const StackId frame : ComparedFrames(stacks, found.stack)) {
    if (stacks[frame].name == found.function) return true;
    if (traits.OwnerOf(stacks[frame].name) >= Owner::kPackage) return false;
  }
  return false;
}

bool IsLikeTheRest(const Difference& times, State state, const Difference& total) {
  if (times.own.work_ns() < kChanceRatio * times.usual_work_ns()) return true;
  if (state != State::kRunning) return false;

  const double own_ns = times.own[State::kRunning];
  const double usual_ns = times.usual[State::kRunning];
  const double own_rest_ns = total.own[State::kRunning] - own_ns;
  const double usual_rest_ns = total.usual[State::kRunning] - usual_ns;
  const bool rest_shows_pace = usual_rest_ns > kMinRestShare * total.usual[State::kRunning];
  const bool is_crowded =
      times.own[State::kCore] > kCrowdedShare * (own_ns + times.own[State::kCore]);
  if ((is_crowded || !rest_shows_pace) && own_ns < kCrowdedRatio * usual_ns) return true;
  if (!rest_shows_pace) return false;
  // Would it have taken half of its excess just by keeping pace with the rest? In doubt it would.
  const double rest_variance = std::max(total.own.work_variance - times.own.work_variance, 0.0);
  const double pace = (own_rest_ns + kPaceErrors * std::sqrt(rest_variance)) / usual_rest_ns;
  return usual_ns * (pace - 1) >= (own_ns - usual_ns) / 2;
}

}  // namespace

std::optional<FunctionExcess> FindFunctionExcess(StackTraits& traits, const Contrast& contrast) {
  const SampledStacks& stacks = traits.profile().samples;
  const Functions own = FunctionsOf(stacks, contrast.own);
  std::vector<Functions> usual;
  usual.reserve(contrast.usual.size());
  for (const TimeSpent& spent : contrast.usual) usual.push_back(FunctionsOf(stacks, spent));

  std::map<NameId, Difference> candidates;
  double most_ns = 0;
  std::vector<StateTimes> others(usual.size());
  for (const auto& [name, function] : own) {
    for (size_t i = 0; i < usual.size(); ++i) {
      const auto entry = usual[i].find(name);
      others[i] = entry == usual[i].end() ? StateTimes() : entry->second.times;
    }
    const Difference times{function.times, MedianOf(others)};
    most_ns = std::max(most_ns, times.work_excess_ns());
    if (times.WorksLonger() && traits.OwnerOf(name) != Owner::kRuntime) candidates[name] = times;
  }

  const Difference total = contrast.total();
  // The loop is on every stack, so a package's function below it says more.
  const auto rank_of = [&](NameId name) {
    const Owner owner = traits.OwnerOf(name);
    const FunctionTimes& function = own.at(name);
    return std::tuple(owner >= Owner::kPackage,
                      owner >= Owner::kPackage && !IsLoop(candidates.at(name), total), owner,
                      function.depth_ns / function.times.work_ns());
  };
  NameId best = kNoName;
  for (const auto& [name, times] : candidates) {
    if (times.work_excess_ns() < kMostOfExcess * most_ns) continue;
    if (best == kNoName || rank_of(name) > rank_of(best)) best = name;
  }
  if (best == kNoName) return std::nullopt;

  FunctionExcess found{.function = best, .times = candidates.at(best)};
  const StateTimes& times = found.times.own;
  // Sleeping longer does not make a thread wait longer for a core. Running does.
  const double extra_share = std::clamp(
      found.times.Excess(State::kRunning) / std::max(times[State::kRunning], 1.0), 0.0, 1.0);
  found.charged_ns = found.times.work_excess_ns() + extra_share * times[State::kCore];
  Locate(traits, contrast, found);
  // The loop leaves no rest to compare it with, so its lines are compared with each other.
  found.is_like_the_rest =
      IsLoop(found.times, total)
          ? found.line == 0 || !IsInline(traits, found) ||
                IsLikeTheRest(TimesOfLine(stacks, contrast, found), found.state, total)
          : IsLikeTheRest(found.times, found.state, total);
  return found;
}

}  // namespace planetrace::report::explain
