// Decides where the steps of one window of a PyTorch trace are.
//
// With a schedule, each `prof.step()` opens a ProfilerStep, and so does the one after the last
// iteration. That last one holds only the job's shutdown, and is marked as cut by its exit.
//
// Without a schedule there is no ProfilerStep, and steps are found as in a capture (see
// tracer/training/pacer.h): from the end of one optimizer's call to the end of its next.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "proto/stream/event_stream.h"

namespace planetrace {

// Both classes take a window's operators, annotations and runtime calls in the order of their
// starts.

class ProfilerStepContents {
 public:
  void BeginStep(int64_t end_ps);
  void Add(const Event& event);

  // Whether the latest step lacks something that all before it hold.
  bool IsLatestUnfinished() const;

 private:
  int64_t steps_ = 0;
  int64_t end_ps_ = INT64_MIN;
  uint8_t in_latest_ = 0;
  uint8_t in_all_earlier_ = UINT8_MAX;
};

class OptimizerSteps {
 public:
  struct Step {
    int64_t number = 0;
    int64_t start_ps = 0;
    int64_t end_ps = 0;
    const char* cut = nullptr;  // Why it is no whole step.
  };

  explicit OptimizerSteps(int64_t first_number) : first_number_(first_number) {}

  // Returns whether the event is the first call of an optimizer, whose thread the steps belong to.
  bool Add(const Event& event);
  // The step in which the latest event began.
  std::optional<int64_t> open_number() const;
  // Ends the last step with the window.
  void Finish(int64_t end_ps);
  // The steps that have ended since the last call.
  std::vector<Step> TakeEnded() { return std::exchange(ended_, {}); }

 private:
  void EndCall();
  void BeginStep(const char* cut_of_last);

  const int64_t first_number_;
  std::optional<int64_t> thread_;
  std::string call_;  // The name of the optimizer's call that is under way, if one is.
  int64_t call_end_ps_ = 0;
  int64_t backward_end_ps_ = INT64_MIN;
  std::string pacer_;
  absl::flat_hash_set<std::string> others_in_step_;
  absl::flat_hash_set<std::string> called_since_backward_;
  std::optional<Step> open_;
  std::vector<Step> ended_;
};

}  // namespace planetrace
