#include "client/diagnose/losses/slow_calls.h"

#include <map>

#include "absl/strings/str_cat.h"
#include "client/diagnose/explain/explanation_text.h"
#include "client/diagnose/losses/slow_calls_sampled.h"
#include "client/diagnose/number_text.h"
#include "client/diagnose/untimed_samples.h"

namespace planetrace::report {
namespace explain {
namespace {

constexpr double kMinTailShare = 0.05;  // Of the handler's time.
// A timed call is slow at this many times the median of its kind, if it is also this long.
constexpr double kSlowCallRatio = 10;
constexpr double kMinSlowCallNs = 100e6;
constexpr int64_t kMinHandlerCalls = 20;
constexpr double kMaxSlowCallShare = 0.2;
constexpr double kMostOfCall = 0.6;

struct SlowCall {
  int process = 0;
  const ThreadTimeline* thread = nullptr;
  const TimedCall* call = nullptr;
  const TimedCall* inner = nullptr;  // The innermost call that takes most of it.
};

// Empty if the call only waited: for work, for a lock, for a core or for the GIL.
std::optional<SlowCall> Examine(StackTraits& traits, int process, const ThreadTimeline& thread,
                                const TimedCall& call) {
  const Profile& profile = traits.profile();
  const Tree& tree = call.is_scope ? profile.scopes : profile.code;
  const double most_ns = kMostOfCall * ToNs(call.ps());
  SlowCall slow{process, &thread, &call, &call};
  if (traits.IsNoService(tree[call.node].name)) return std::nullopt;
  // A call that takes most of it begins in its first half.
  const TimedCall* const end = thread.long_calls.data() + thread.long_calls.size();
  for (const TimedCall* inner = &call + 1;
       inner != end && inner->start_ps < call.start_ps + call.ps() / 2; ++inner) {
    if (inner->is_scope != call.is_scope || ToNs(inner->ps()) < most_ns) continue;
    if (traits.IsNoService(tree[inner->node].name)) return std::nullopt;
    if (tree[inner->node].parent == slow.inner->node) slow.inner = inner;
  }
  double held_up_ns = 0;
  for (const SampleRow& row : RowsIn(thread, call)) {
    const bool is_held_up = row.key.activity == ThreadActivity::kWaitingForCore ||
                            row.key.activity == ThreadActivity::kWaitingForGil ||
                            traits.AwaitsRequest(row.key);
    held_up_ns += is_held_up ? ToNs(row.OverlapPs(call.start_ps, call.end_ps)) : 0;
  }
  return held_up_ns < most_ns ? std::optional(slow) : std::nullopt;
}

// By whether they are scopes, and by node. Each process's are in the order of time on each thread.
using SlowCallsByKind = std::map<std::pair<bool, NodeId>, std::vector<SlowCall>>;

SlowCallsByKind GatherSlowCalls(StackTraits& traits, const Job& job) {
  const Profile& profile = traits.profile();
  SlowCallsByKind all;
  std::map<std::pair<bool, NodeId>, double> medians_ns;
  for (const int i : job.processes) {
    if (profile.processes[i].role == kLauncherRole) continue;
    for (const ThreadTimeline& thread : profile.processes[i].threads) {
      for (const TimedCall& call : thread.long_calls) {
        const Node& node = (call.is_scope ? profile.scopes : profile.code)[call.node];
        // A call that is still open at the end may be stuck.
        if (ToNs(call.ps()) < kMinSlowCallNs || node.calls.count() < kMinHandlerCalls ||
            call.end_ps >= profile.window.end_ps ||
            (!call.is_scope && traits.OwnerOf(node.name) != Owner::kJob)) {
          continue;
        }
        const auto [median, is_new] = medians_ns.try_emplace({call.is_scope, call.node});
        if (is_new) median->second = node.calls.PercentileNs(50);
        if (ToNs(call.ps()) < kSlowCallRatio * median->second) continue;
        if (const auto slow = Examine(traits, i, thread, call)) all[median->first].push_back(*slow);
      }
    }
  }
  return all;
}

// A first call loads and compiles what the rest find ready, in every process alike.
void LeaveOutWarmUp(std::vector<SlowCall>& calls) {
  if (std::ranges::none_of(calls, [](const SlowCall& slow) { return slow.call->is_first; })) return;
  std::map<int, int64_t> first_ps;
  for (const SlowCall& slow : calls) {
    int64_t& first = first_ps.try_emplace(slow.process, INT64_MAX).first->second;
    first = std::min(first, slow.call->start_ps);
  }
  std::erase_if(calls, [&](auto& slow) { return slow.call->start_ps == first_ps[slow.process]; });
}

std::optional<SlowCalls> FindTimedSlowCalls(StackTraits& traits, const Job& job) {
  const Profile& profile = traits.profile();
  std::optional<SlowCalls> best;
  for (auto& [kind, calls] : GatherSlowCalls(traits, job)) {
    LeaveOutWarmUp(calls);
    const Tree& tree = kind.first ? profile.scopes : profile.code;
    const Durations& all = tree[kind.second].calls;
    const auto count = static_cast<int64_t>(calls.size());
    if (count == 0 ||
        static_cast<double>(count) > kMaxSlowCallShare * static_cast<double>(all.count())) {
      continue;
    }
    const SlowCall& longest =
        *std::ranges::max_element(calls, {}, [](const SlowCall& slow) { return slow.call->ps(); });
    SlowCalls found{.stack = StackOf(profile, tree, longest.inner->node),
                    .is_scopes = kind.first,
                    .count = count,
                    .handler_ns = all.total_ns(),
                    .process = longest.process,
                    .longest = *longest.call,
                    .handler_calls = all.count(),
                    .median_ns = all.PercentileNs(50)};
    // The working time is that of the outermost caller that is no loop.
    for (NodeId at = kind.second; at != kRoot; at = tree[at].parent) {
      const Durations& outer = tree[at].calls;
      if (outer.count() < kMinHandlerCalls ||
          (!kind.first && traits.OwnerOf(tree[at].name) != Owner::kJob))
        continue;
      found.handler_ns = std::max(found.handler_ns, outer.total_ns());
    }
    for (const SlowCall& slow : calls) {
      found.slow_ns += ToNs(slow.call->ps()) - found.median_ns;
      found.times.emplace_back(slow.process, *slow.call);
    }
    const auto callers =
        static_cast<std::ptrdiff_t>(StackOf(profile, tree, kind.second).size()) - 1;
    found.stack.erase(found.stack.begin(), found.stack.begin() + callers);
    // A caller comes before its callees, and is what a user times.
    if (!best || kMostOfCall * found.slow_ns > best->slow_ns) best = std::move(found);
  }
  return best;
}

bool AreTheSame(const SlowCalls& timed, const SlowCalls& sampled) {
  return std::ranges::any_of(timed.times, [&](const std::pair<int, Interval>& call) {
    return call.first == sampled.process &&
           2 * sampled.longest.OverlapPs(call.second.start_ps, call.second.end_ps) >
               std::min(sampled.longest.ps(), call.second.ps());
  });
}

std::string NameOfPlace(const SlowCalls& calls) {
  return calls.is_scopes ? calls.stack.back() : MostTellingFrame(calls.stack);
}

// `handler` gives the calls, and `place` where they are slow. They may be one and the same.
Finding DescribeSlowCalls(StackTraits& traits, const Job& job, const SlowCalls& handler,
                          const SlowCalls& place) {
  const Profile& profile = traits.profile();
  const bool is_sampled = place.handler_calls == 0;
  Finding finding = FindingAbout(profile, {handler.process}, "slow_calls");
  finding.ranks.clear();  // Any of them may get the next such call.
  finding.rank = kNoRank;
  finding.when = handler.longest;
  finding.cost = std::min(handler.slow_ns / handler.handler_ns, 1.0);
  const std::string function = NameOfPlace(place);
  const std::string name = ShortFrameName(function);
  const std::string handler_name = ShortFrameName(handler.stack[0]);
  const auto count = static_cast<double>(handler.count);
  finding.summary =
      absl::StrCat(handler.count == 1 ? "One call of " : "Some calls of ", handler_name,
                   job.label.empty() ? "" : " in ", job.label,
                   handler.count == 1 ? " takes " : " take ", TimeText(handler.slow_ns / count),
                   " longer than most", name == handler_name ? "" : absl::StrCat(", in ", name));
  finding.evidence.push_back(absl::StrCat(
      handler.handler_calls == 0 ? absl::StrCat("Samples show ", Plural(handler.count, "such call"))
                                 : absl::StrCat("That is ", FormatCount(handler.count), " of ",
                                                Plural(handler.handler_calls, "call"),
                                                ", whose median is ", TimeText(handler.median_ns)),
      ", with ", PercentText(finding.cost), " of the working time."));
  finding.cause = RootCause::kCode;
  std::string state;
  if (is_sampled) {
    const StackAndState& key = place.longest_sample;
    const uint16_t marks = traits.MarksOf(key.stack);
    finding.cause = (marks & kInGc) != 0 ? RootCause::kGc
                    : (marks & kInCompiler) != 0
                        ? RootCause::kCompile
                        : CauseOfState(traits.StateOf(key, Meeting::kNone));
    state = key.activity == ThreadActivity::kBlocked
                ? absl::StrCat(", blocked in ", profile.names[key.detail])
            : finding.cause == RootCause::kGc ? ", collecting garbage"
                                              : ", running";
  }
  finding.evidence.push_back(absl::StrCat(
      "The longest begins at ", TimeText(profile.SinceOriginNs(handler.longest.start_ps)),
      " and lasts ", TimeText(ToNs(handler.longest.ps())), ", in ", DescribeStack(place.stack),
      place.line > 0 ? absl::StrCat(", at line ", place.line, " of ",
                                    analysis::ParseFrameName(function).function)
                     : "",
      state, "."));
  finding.causes = {{.view = place.is_scopes ? "scopes" : "code",
                     .name = function,
                     .stack = place.stack,
                     .own_ns = place.slow_ns,
                     .is_sampled = is_sampled}};
  finding.advice =
      finding.cause == RootCause::kCode
          ? absl::StrCat("Do the work of ", name,
                         " ahead of time or in the background, or cache its result.")
      : finding.cause == RootCause::kGc
          ? "Call gc.freeze() after start-up, so that collections pass over what is loaded by then."
          : AdviceOn(finding.cause, name);
  return finding;
}

}  // namespace
}  // namespace explain

bool CanShowSlowCalls(const Profile& profile, const Job& job) {
  bool has_calls = false;
  for (const int i : job.processes) {
    const ProcessProfile& process = profile.processes[i];
    if (process.step_times.count() > 0 || process.cut_step_ps > 0) return false;
    if (HasUntimedSamples(process)) return false;
    if (has_calls || process.role == kLauncherRole) continue;
    has_calls = std::ranges::any_of(process.threads, [&](const ThreadTimeline& thread) {
      return !thread.long_calls.empty() || std::ranges::any_of(thread.rows, [&](auto& row) {
        return profile.samples[row.key.stack].has_python;
      });
    });
  }
  return has_calls;
}

std::vector<Finding> FindingsOnSlowCalls(const Profile& profile, const Job& job) {
  if (!CanShowSlowCalls(profile, job)) return {};
  explain::StackTraits traits(profile);
  std::optional<explain::SlowCalls> timed = explain::FindTimedSlowCalls(traits, job);
  std::optional<explain::SlowCalls> sampled = explain::FindSampledSlowCalls(traits, job);
  for (std::optional<explain::SlowCalls>* calls : {&timed, &sampled}) {
    if (*calls && (*calls)->slow_ns < explain::kMinTailShare * (*calls)->handler_ns) calls->reset();
  }
  if (!timed && !sampled) return {};
  if (timed && sampled && !explain::AreTheSame(*timed, *sampled)) {
    (timed->slow_ns < sampled->slow_ns ? timed : sampled).reset();
  }
  // Timed calls give the better figures, and samples the line and the state.
  const explain::SlowCalls& handler = timed ? *timed : *sampled;
  const bool agree = sampled && 2 * sampled->slow_ns >= handler.slow_ns;
  return {explain::DescribeSlowCalls(traits, job, handler, agree ? *sampled : handler)};
}

}  // namespace planetrace::report
