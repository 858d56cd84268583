// The lost time is split by what the threads were doing, and only then by function. The first of
// these that explains enough of it is the cause:
//
//   1. the GPU's kernels
//   2. garbage collection or compilation
//   3. the largest of: waits for the GIL, waits for a core, and one function's extra work
//   4. where that function only waits, the worker or thread that it waits for
//   5. page faults, or a crowded machine, with no one function
//   6. timed calls and scopes
//   7. the loader
#include "client/diagnose/explain/explain.h"

#include <functional>

#include "client/diagnose/explain/explanation_text.h"

namespace planetrace::report {
namespace explain {
namespace {

// The shares of the lost time that make something a cause, and that put it before all others.
constexpr double kSomeOfLoss = 0.3;
constexpr double kMostOfLoss = 0.5;
// Up to this many times its usual length, a function or a pause may only have been stretched.
constexpr double kMaxStretch = 2;

class Explainer {
 public:
  Explainer(StackTraits& traits, const Comparison& comparison, double lost_ns, Writer& writer)
      : traits_(traits),
        comparison_(comparison),
        lost_ns_(lost_ns),
        writer_(writer),
        drivers_(Measure(traits, comparison, Threads::kDrivers)),
        total_(drivers_.has_samples() ? drivers_.total() : Difference()) {
    if (drivers_.has_samples()) function_ = FindFunctionExcess(traits, drivers_);
  }

  void Run(const std::function<std::vector<Cause>()>& find_timed_calls) {
    if (TryPause(RootCause::kGc, &TimeSpent::gc_ns) ||
        TryPause(RootCause::kCompile, &TimeSpent::compile_ns) || TryWaits()) {
      return;
    }
    const bool is_loading = Excess(&TimeSpent::loading_ns) >= kMostOfLoss * lost_ns_;
    if (is_loading)
      writer_.Loading(drivers_.own.loading_ns, drivers_.UsualNs(&TimeSpent::loading_ns));
    if (TryFunction(is_loading)) return;
    if (total_.Excess(State::kMemory) >= kMostOfLoss * lost_ns_ && total_.WorksLonger()) {
      return writer_.PageFaults(total_);
    }
    // Where all wait for cores, which of them comes last is chance, and samples may not show why.
    if (!is_loading && IsCrowded()) return writer_.Contention(total_, nullptr);
    if (!is_loading && function_ && function_->is_like_the_rest &&
        total_.work_excess_ns() >= kSomeOfLoss * lost_ns_) {
      return writer_.SlowerEverywhere(total_);
    }
    // Timed calls stretch with any wait, so they speak only if samples do not point elsewhere.
    const double waits_ns = total_.Excess(State::kCore) + total_.Excess(State::kGil);
    if (waits_ns < kSomeOfLoss * lost_ns_) {
      std::vector<Cause> causes = find_timed_calls();
      if (!causes.empty()) return writer_.Calls(std::move(causes), is_loading);
    }
    if (is_loading) return IsCrowded() ? writer_.Contention(total_, nullptr) : writer_.Loader();
    writer_.Unknown(!drivers_.own.stacks.empty());
  }

 private:
  double Excess(double TimeSpent::*part) const {
    return drivers_.own.*part - drivers_.UsualNs(part);
  }

  bool IsCrowded() const {
    const double core_ns = total_.own[State::kCore];
    return core_ns >= kMostOfLoss * lost_ns_ && core_ns >= total_.own[State::kRunning] / 2;
  }

  static bool Explains(const std::optional<FunctionExcess>& found, double ns) {
    return found && !found->is_like_the_rest && found->charged_ns >= kSomeOfLoss * ns;
  }

  bool TryPause(RootCause cause, double TimeSpent::*part) {
    if (Excess(part) < kMostOfLoss * lost_ns_) return false;
    const double usual_ns = drivers_.UsualNs(part);
    const bool is_stretched = drivers_.own.*part < kMaxStretch * usual_ns &&
                              total_.Excess(State::kCore) >= kMostOfLoss * lost_ns_;
    if (is_stretched) return false;
    writer_.Pause(cause, drivers_.own.*part, usual_ns);
    if (Explains(function_, lost_ns_) && traits_.OwnerOf(function_->function) == Owner::kJob) {
      writer_.AlsoIn(*function_);
    }
    return true;
  }

  // The GIL or a core, if that is more than any function explains.
  bool TryWaits() {
    const bool has_function = Explains(function_, lost_ns_);
    const double least_ns =
        std::max(kSomeOfLoss * lost_ns_, has_function ? function_->charged_ns : 0);
    const double core_ns = total_.Excess(State::kCore) - (has_function ? function_->core_ns() : 0);
    const double gil_ns = total_.Excess(State::kGil);
    // A thread that gets the GIL has been asleep, and may have to wait for a core too.
    if (gil_ns >= kSomeOfLoss * lost_ns_ && gil_ns + std::max(core_ns, 0.0) >= least_ns &&
        total_.WaitsLonger(State::kGil)) {
      const Contrast holders = Measure(traits_, comparison_, Threads::kGilHolders);
      std::optional<FunctionExcess> holder = FindFunctionExcess(traits_, holders);
      if (!Explains(holder, gil_ns)) holder.reset();
      // The holder may keep the GIL for so long only because it has no core.
      if (!holder && holders.total().Excess(State::kCore) >= kMostOfLoss * gil_ns) {
        const Difference held = holders.total();
        writer_.Contention(total_, &held);
        return true;
      }
      if (holder || gil_ns >= core_ns) {
        writer_.Gil(total_, holder);
        return true;
      }
    }
    if (core_ns < least_ns || !total_.WaitsLonger(State::kCore)) return false;
    writer_.Contention(total_, nullptr);
    return true;
  }

  bool TryFunction(bool is_loading) {
    const bool has_function = Explains(function_, lost_ns_);
    is_loading =
        is_loading || (has_function && (traits_.MarksOf(function_->stack) & kInLoader) != 0);
    const bool waits = has_function ? function_->state == State::kLock : is_loading;
    const bool may_be_stretched =
        has_function && function_->state == State::kRunning &&
        function_->times.own.work_ns() < kMaxStretch * function_->times.usual_work_ns();
    if (!waits && !may_be_stretched) {
      if (has_function) writer_.Function(*function_, Threads::kDrivers, is_loading);
      return has_function;
    }
    // A thread waits, or spins, for as long as those that it has handed its work to take.
    Difference others;
    for (const Threads threads : {Threads::kWorkers, Threads::kHelpers}) {
      const Contrast contrast = Measure(traits_, comparison_, threads);
      const Difference total = contrast.total();
      const std::optional<FunctionExcess> found = FindFunctionExcess(traits_, contrast);
      if (waits && Explains(found, lost_ns_) &&
          found->charged_ns >= total.Excess(State::kCore) - found->core_ns() &&
          traits_.OwnerOf(found->function) >= Owner::kPackage) {
        writer_.Function(*found, threads, is_loading);
        return true;
      }
      others.own.Add(total.own);
      others.usual.Add(total.usual);
    }
    if (others.Excess(State::kCore) >= kMostOfLoss * lost_ns_ && others.WaitsLonger(State::kCore)) {
      writer_.Contention(total_, &others);
      return true;
    }
    if (!has_function) return false;
    if (waits) {
      // Such a wait only shows that something else is late.
      const bool is_in_library = traits_.OwnerOf(function_->function) != Owner::kJob;
      if ((traits_.MarksOf(function_->stack) & (kInEngine | kInLoader)) != 0 ||
          (is_in_library && IsCrowded())) {
        return false;
      }
    }
    writer_.Function(*function_, Threads::kDrivers, is_loading);
    return true;
  }

  StackTraits& traits_;
  const Comparison& comparison_;
  const double lost_ns_;
  Writer& writer_;
  const Contrast drivers_;
  const Difference total_;  // It is empty unless both sides have samples.
  std::optional<FunctionExcess> function_;
};

}  // namespace
}  // namespace explain

void ExplainSlowRank(const Profile& profile, int process, const std::vector<int>& peers,
                     double lost_ns, Finding& finding) {
  explain::StackTraits traits(profile);
  explain::Writer writer(traits, process, 0, finding);
  const explain::Comparison comparison = explain::CompareWithPeers(profile, process, peers);
  if (comparison.usual.empty() || !(lost_ns > 0)) {
    return writer.Unknown(profile.processes[process].samples > 0);
  }
  // A slow GPU comes first, since it also makes the host wait.
  if (const auto kernels = explain::FindSlowKernels(profile, comparison, lost_ns)) {
    return writer.Kernels(*kernels);
  }
  explain::Explainer(traits, comparison, lost_ns, writer).Run([&] {
    return explain::FindSlowCalls(profile, comparison, lost_ns);
  });
}

void ExplainStalls(const Profile& profile, std::span<const Stall> stalls, Finding& finding) {
  if (stalls.empty()) return;
  explain::StackTraits traits(profile);
  explain::Writer writer(traits, stalls[0].process, stalls.size(), finding);
  const explain::Comparison comparison = explain::CompareWithOtherSteps(profile, stalls);
  double lost_ns = 0;
  for (const Stall& stall : stalls) lost_ns += ToNs(stall.lost_ps);
  if (comparison.own.empty() || !(lost_ns > 0)) {
    return writer.Unknown(profile.processes[stalls[0].process].samples > 0);
  }
  if (const auto kernel = explain::FindStalledKernel(profile, stalls[0])) {
    return writer.Kernels(*kernel);
  }
  explain::Explainer(traits, comparison, lost_ns, writer).Run([&] {
    return explain::FindStalledCalls(profile, comparison, lost_ns);
  });
}

}  // namespace planetrace::report
