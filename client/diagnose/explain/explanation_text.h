// Writes each cause of lost time into a finding: the end of its summary, evidence and advice.
#pragma once

#include "client/diagnose/explain/function_excess.h"
#include "client/diagnose/explain/timed_causes.h"

namespace planetrace::report::explain {

class Writer {
 public:
  // `stalls` is how many steps are explained, or 0 for a process against its peers. `process` is
  // the worst.
  Writer(StackTraits& traits, int process, size_t stalls, Finding& finding);

  // Each of these gives the cause. Call one.
  void Kernels(const KernelExcess& kernels);
  void Pause(RootCause cause, double own_ns, double usual_ns);  // kGc or kCompile.
  void Function(const FunctionExcess& found, Threads threads, bool is_loading);
  void Calls(std::vector<Cause> causes, bool is_loading);
  void Loader();
  void Gil(const Difference& total, const std::optional<FunctionExcess>& holder);
  void Contention(const Difference& drivers, const Difference* others);
  void PageFaults(const Difference& total);
  void SlowerEverywhere(const Difference& total);
  void Unknown(bool has_samples);

  // These add evidence.
  void Loading(double own_ns, double usual_ns);
  void AlsoIn(const FunctionExcess& found);

 private:
  // "It spends", or "The slow steps spend".
  std::string Says(absl::string_view verb) const;
  std::string Against(double usual_ns) const;
  std::string PlaceOf(const FunctionExcess& found);
  Cause CauseOf(const FunctionExcess& found, const char* view);
  void Conclude(RootCause cause, absl::string_view ending, std::string advice);
  // Adds the machine's faults of these kinds, on the process's host. Returns whether one is known
  // to be of this very process.
  bool AddFaults(std::initializer_list<absl::string_view> kinds);

  StackTraits& traits_;
  const Profile& profile_;
  const ProcessProfile& process_;
  const size_t stalls_;
  Finding& finding_;
};

// What a user can do about time that goes to `place` in this state.
RootCause CauseOfState(State state);
std::string AdviceOn(RootCause cause, const std::string& place);

}  // namespace planetrace::report::explain
