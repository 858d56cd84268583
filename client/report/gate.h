// The verdict of --fail-if-slower: whether a run's steps are slower than a baseline's.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/report/gate_run.h"
#include "client/report/step_change.h"

namespace planetrace::report {

// From the best to the worst. A run's is the worst of its jobs'.
enum class GateVerdict {
  kPassed,
  kUnclear,  // Not shown to be slower, but noise could hide a change past the limit.
  kNotCompared,
  kSlower,  // By more than the limit, and by more than noise.
};
// As JSON has it: "not_compared".
const char* NameOf(GateVerdict verdict);

struct Growth {
  std::string view;
  std::string name;
  double ns = 0;  // Of one step.
  double baseline_ns = 0;
};

struct JobVerdict {
  std::string job;
  GateVerdict verdict = GateVerdict::kNotCompared;
  std::string summary;
  size_t steps = 0;
  size_t baseline_steps = 0;
  std::optional<StepChange> measured;
  std::vector<Growth> grew;
  std::vector<std::string> notes;
};

struct Gate {
  double limit = 0;
  GateVerdict verdict = GateVerdict::kNotCompared;
  std::string summary;  // It starts with the verdict.
  std::vector<JobVerdict> jobs;

  // What a reader is told: the summary, and then the details.
  std::vector<std::string> Lines() const;
};

// 0.05 for "5%", "5" or "5.0 %".
absl::StatusOr<double> ParseGateLimit(const std::string& text);

Gate JudgeGate(const GateRun& baseline, const GateRun& run, double limit);

}  // namespace planetrace::report
