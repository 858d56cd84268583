#include "client/diagnose/losses/recompilation.h"

#include <map>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "client/diagnose/number_text.h"
#include "proto/base/units.h"
#include "re2/re2.h"

namespace planetrace::report {
namespace {

constexpr double kMinRecompilingShare = 0.02;
// Without steps, compilations that follow each other more closely than this are one round.
constexpr int64_t kPauseBetweenRoundsPs = 1'000'000'000'000;
// Without steps nothing tells start-up from the rest, so it takes this many rounds.
constexpr size_t kMinRoundsWithoutSteps = 3;
constexpr int64_t kMinRecompilationsToBlame = 4;
// What the agent calls the second half of a graph, which is compiled when it first runs.
constexpr absl::string_view kCompiledBackwardPass = "backward pass";

// The time that recompilations are looked for in, and are a share of.
Interval JudgedTimeOf(const Profile& profile, const ProcessProfile& process) {
  Interval time = process.training;
  if (time.ps() == 0) {
    time = {std::max(process.seen.start_ps, profile.window.start_ps),
            std::min(process.seen.end_ps, profile.window.end_ps)};
  }
  time.end_ps = std::min(time.end_ps, process.signs.compilations_until_ps);
  return time;
}

// How many of its whole steps have ended by then.
int64_t StepsEndedBy(const ProcessProfile& process, int64_t time_ps) {
  return std::ranges::upper_bound(process.steps, time_ps, {}, &Step::end_ps) -
         process.steps.begin();
}

// A number for each compilation, which is the same for those of one step or burst.
std::vector<int64_t> RoundsOf(const ProcessProfile& process, const Interval& judged) {
  const std::vector<Compilation>& all = process.signs.compilations;
  std::vector<int64_t> rounds(all.size());
  // A server that compiles for each request never pauses. Start-up differs from that in that it
  // keeps meeting new functions, and ends.
  const bool never_ends = !all.empty() && all.back().end_ps > judged.end_ps - judged.ps() / 4;
  absl::flat_hash_map<NameId, int64_t> latest_round;
  int64_t new_function_ps = 0;
  for (size_t i = 0; i < all.size(); ++i) {
    const auto [latest, is_new_function] = latest_round.try_emplace(all[i].function);
    if (is_new_function) new_function_ps = all[i].end_ps;
    const bool is_listed =
        !process.steps.empty() &&
        (!process.has_more_steps || all[i].start_ps < process.steps.back().end_ps);
    if (is_listed) {
      rounds[i] = StepsEndedBy(process, all[i].start_ps);
    } else if (i > 0) {
      const bool repeats = never_ends && all[i].compiler == Compilation::Compiler::kJax &&
                           latest->second == rounds[i - 1] &&
                           all[i].start_ps - new_function_ps >= kPauseBetweenRoundsPs;
      const bool is_new = repeats || all[i].reason != kNoName ||
                          all[i].start_ps - all[i - 1].end_ps >= kPauseBetweenRoundsPs;
      rounds[i] = rounds[i - 1] + (is_new ? 1 : 0);
    }
    latest->second = rounds[i];
  }
  return rounds;
}

// It is 0 without steps.
int64_t StepNumberOf(const ProcessProfile& process, int64_t round) {
  if (process.steps.empty()) return 0;
  return process.steps[std::min<size_t>(round, process.steps.size() - 1)].number;
}

bool IsAfterWarmUp(const ProcessProfile& process, int64_t round) {
  return StepNumberOf(process, round) >= kEarlySteps;
}

// Whether the guard tells training from evaluation.
bool IsOfMode(const std::string& reason) {
  static const LazyRE2 kMode = {
      R"(GLOBAL_STATE changed|grad_mode|is_grad_enabled|\btraining\b|requires_grad mismatch)"
      R"(|dispatch key set mismatch)"};
  return RE2::PartialMatch(reason, *kMode);
}

// Leaves out those of the first steps, if the recording shows that they came to an end.
void LeaveOutEarlyRounds(const ProcessProfile& process, const std::vector<int64_t>& rounds,
                         std::vector<size_t>& again) {
  if (process.steps.empty() || process.steps.back().number < 3 * kEarlySteps) return;
  const auto later =
      std::ranges::find_if(again, [&](size_t i) { return IsAfterWarmUp(process, rounds[i]); });
  // Numbers that count from the start of the recording do not show that the job is young.
  const bool goes_on =
      later != again.end() &&
      (process.step_numbers_are_local || StepNumberOf(process, rounds[*later]) < 2 * kEarlySteps);
  if (!goes_on) again.erase(again.begin(), later);
}

// Indexes into ProcessSigns::compilations. Empty if it compiles only to start up.
std::vector<size_t> RecompilationsOf(const Profile& profile, const ProcessProfile& process) {
  const std::vector<Compilation>& all = process.signs.compilations;
  const Interval judged = JudgedTimeOf(profile, process);
  const std::vector<int64_t> rounds = RoundsOf(process, judged);
  struct Rounds {
    int64_t first = 0;
    int64_t last = 0;
    int64_t first_in_other_mode = -1;  // As for the first evaluation, which is start-up too.
  };
  absl::flat_hash_map<NameId, Rounds> of_function;
  for (size_t i = 0; i < all.size(); ++i) {
    Rounds& own = of_function.try_emplace(all[i].function, Rounds{rounds[i]}).first->second;
    if (own.first_in_other_mode < 0 && IsOfMode(profile.names[all[i].reason])) {
      own.first_in_other_mode = rounds[i];
    }
    if (rounds[i] != own.first_in_other_mode) own.last = rounds[i];
  }
  const bool misses_start_up = IsAfterWarmUp(process, 0);
  std::vector<size_t> again;
  bool is_again = false;
  for (size_t i = 0; i < all.size(); ++i) {
    // A backward pass is as new as the forward pass before it.
    if (profile.names[all[i].function] != kCompiledBackwardPass) {
      const Rounds& own = of_function[all[i].function];
      is_again =
          (all[i].reason != kNoName || (misses_start_up ? own.last : rounds[i]) > own.first) &&
          rounds[i] != own.first_in_other_mode &&
          judged.OverlapPs(all[i].start_ps, all[i].end_ps) > 0;
    }
    if (is_again) again.push_back(i);
  }
  LeaveOutEarlyRounds(process, rounds, again);
  absl::flat_hash_set<int64_t> rounds_with_some;
  for (const size_t i : again) {
    if (profile.names[all[i].function] != kCompiledBackwardPass) rounds_with_some.insert(rounds[i]);
  }
  if (rounds_with_some.empty()) return {};
  const bool goes_on = process.steps.empty() ? rounds_with_some.size() >= kMinRoundsWithoutSteps
                                             : rounds_with_some.size() > 1 ||
                                                   IsAfterWarmUp(process, rounds[again[0]]);
  return goes_on ? again : std::vector<size_t>();
}

struct Recompiling {
  int process = 0;
  std::vector<size_t> compilations;
  int64_t ps = 0;
};

// Ranks that meet in collectives all wait while any one of them compiles.
double PsOfAnyRecompiling(const Profile& profile, const std::vector<Recompiling>& all) {
  std::vector<const Compilation*> by_start;
  for (const Recompiling& one : all) {
    const ProcessProfile& process = profile.processes[one.process];
    if (process.collectives.empty()) continue;
    for (const size_t i : one.compilations) by_start.push_back(&process.signs.compilations[i]);
  }
  std::ranges::sort(by_start, {}, &Compilation::start_ps);
  IntervalUnion any;
  for (const Compilation* one : by_start) any.Add(one->start_ps, one->start_ps + one->busy_ps);
  return static_cast<double>(any.ps());
}

std::string AdviceOnRecompiling(const Compilation& example, const std::string& reason) {
  if (example.compiler == Compilation::Compiler::kJax) {
    return "Pad or bucket the inputs to a few shapes, and keep static arguments and the jitted "
           "function itself the same; JAX_EXPLAIN_CACHE_MISSES=1 says what changed.";
  }
  if (reason.empty()) {
    return "Run with TORCH_LOGS=recompiles to see which guard fails, and keep that input the same.";
  }
  static const LazyRE2 kOfShape = {"(?:size|stride|rank) mismatch|\\.(?:size|stride)\\(\\)"};
  if (RE2::PartialMatch(reason, *kOfShape)) {
    return "Pad or bucket the inputs to a few shapes, or compile with dynamic=True or "
           "torch._dynamo.mark_dynamic.";
  }
  return "Keep what that guard tests the same from call to call, or pass it as a tensor.";
}

// Says which function the process compiles most, how often and why.
void DescribeRecompiling(const Profile& profile, const Recompiling& worst, Finding& finding) {
  const ProcessProfile& process = profile.processes[worst.process];
  const std::vector<Compilation>& all = process.signs.compilations;
  std::map<NameId, int64_t> ps_by_function;
  for (const size_t i : worst.compilations) {
    if (profile.names[all[i].function] == kCompiledBackwardPass) continue;
    ps_by_function[all[i].function] += all[i].busy_ps;
  }
  const auto most =
      std::ranges::max_element(ps_by_function, {}, [](auto& of) { return of.second; });
  const Compilation* longest = nullptr;
  NameId reason = kNoName;
  uint64_t count = 0;
  Interval starts{INT64_MAX, 0};
  for (const size_t i : worst.compilations) {
    if (all[i].function != most->first) continue;
    ++count;
    starts = {std::min(starts.start_ps, all[i].start_ps), all[i].start_ps};
    if (longest == nullptr || all[i].busy_ps > longest->busy_ps) longest = &all[i];
    if (all[i].reason != kNoName) reason = all[i].reason;
  }
  const std::string& name = profile.names[most->first];
  absl::StrAppend(&finding.summary, name.empty() ? "" : ", in ", name);
  const auto times = static_cast<double>(count);
  const auto steps_between = static_cast<double>(StepsEndedBy(process, starts.end_ps) -
                                                 StepsEndedBy(process, starts.start_ps));
  std::string pace;
  if (count > 1 && steps_between >= 2 * (times - 1) && !process.has_more_steps) {
    pace = absl::StrCat(", about every ", std::lround(steps_between / (times - 1)), " steps");
  } else if (!process.steps.empty()) {
    pace = absl::StrCat(" in ", Plural(process.step_times.count(), "step"));
  }
  finding.evidence.push_back(absl::StrCat(
      longest->compiler == Compilation::Compiler::kJax ? "JAX" : "torch.compile", " compiled ",
      name.empty() ? "a function" : name, " again ", Plural(count, "time"), pace, ": ",
      TimeText(ToNs(most->second) / times), " each, and ", TimeText(ToNs(worst.ps)), " in all",
      ps_by_function.size() > 1
          ? absl::StrCat(" with ", Plural(ps_by_function.size() - 1, "other function"))
          : "",
      "."));
  if (reason != kNoName) {
    finding.evidence.push_back(absl::StrCat("The guard that failed last: ", profile.names[reason]));
  }
  if (!name.empty()) {
    finding.causes.push_back(
        {.view = "compilations", .name = name, .stack = {name}, .own_ns = ToNs(most->second)});
  }
  finding.advice = AdviceOnRecompiling(*longest, profile.names[reason]);
  finding.when = {longest->start_ps, longest->end_ps};
}

}  // namespace

bool CanShowRecompilation(const ProcessProfile& process) {
  // Whatever records the steps of those frameworks records their compilations too.
  return !process.signs.compilations.empty() || process.steps_with_parts > 0 ||
         (process.steps_were_found && !process.steps.empty());
}

std::optional<Finding> FindRecompilation(const Profile& profile, const Job& job) {
  std::vector<Recompiling> all;
  for (const int i : job.processes) {
    const ProcessProfile& process = profile.processes[i];
    Recompiling one{i, RecompilationsOf(profile, process)};
    if (one.compilations.empty()) continue;
    const Interval judged = JudgedTimeOf(profile, process);
    for (const size_t at : one.compilations) {
      const Compilation& compilation = process.signs.compilations[at];
      one.ps +=
          std::min(compilation.busy_ps, judged.OverlapPs(compilation.start_ps, compilation.end_ps));
    }
    all.push_back(std::move(one));
  }
  if (all.empty()) return std::nullopt;
  std::ranges::stable_sort(all, std::greater(), &Recompiling::ps);
  const ProcessProfile& worst = profile.processes[all[0].process];
  const bool has_steps = worst.training.ps() > 0;
  // Training time leaves out the pauses between a profiler's windows.
  const int64_t judged_ps = std::min(JudgedTimeOf(profile, worst).ps(),
                                     has_steps ? worst.in_training.wall_ps : INT64_MAX);
  const double lost_ps = std::max(static_cast<double>(all[0].ps), PsOfAnyRecompiling(profile, all));
  const double share = std::min(1.0, lost_ps / static_cast<double>(judged_ps));
  if (!(share >= kMinRecompilingShare)) return std::nullopt;

  std::vector<int> culprits;
  culprits.reserve(all.size());
  for (const Recompiling& one : all) culprits.push_back(one.process);
  Finding finding{.kind = "recompilation", .culprits = culprits};
  const std::string loss =
      absl::StrCat(PercentText(share), has_steps ? " of the step time" : " of the time");
  // Where every rank meets a new shape now and then, a short capture finds some of them at it.
  const bool keeps_at_it = std::ranges::all_of(all, [&](const Recompiling& one) {
    const std::vector<Compilation>& own = profile.processes[one.process].signs.compilations;
    return std::ranges::count_if(one.compilations, [&](size_t i) {
             return profile.names[own[i].function] != kCompiledBackwardPass;
           }) >= kMinRecompilationsToBlame;
  });
  if (keeps_at_it && 2 * all.size() <= job.members.size() && worst.rank != kNoRank) {
    finding = FindingAbout(profile, culprits, "recompilation");
    finding.summary = absl::StrCat(SubjectOf(profile, culprits),
                                   all.size() > 1 ? " compile" : " compiles", " again for ", loss);
  } else {
    finding.summary = "Compiling again takes " + loss;
  }
  finding.cause = RootCause::kCompile;
  finding.cost = share;
  DescribeRecompiling(profile, all[0], finding);
  if (job.members.size() > 1) {
    finding.evidence.push_back(absl::StrCat("That is ", worst.label, ". ", all.size(), " of ",
                                            Plural(job.members.size(), "process", "processes"),
                                            " compiled again."));
  }
  return finding;
}

}  // namespace planetrace::report
