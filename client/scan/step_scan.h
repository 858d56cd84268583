// Chooses a process's steps from all the events that claim to be one.
#pragma once

#include <map>
#include <vector>

#include "client/scan/device_steps.h"
#include "client/scan/sighting.h"
#include "client/scan/training_time.h"

namespace planetrace::report {

// A step with a number below this is taken to be from the start of its job.
inline constexpr int64_t kEarlySteps = 10;
// It takes this many steps to say what is usual.
inline constexpr int64_t kEnoughSteps = 5;

class StepScan {
 public:
  // What happens once in an iteration, however many optimizer steps it has.
  enum Sign : uint8_t { kLoadsBatch = 1, kRunsBackward = 2 };

  StepScan(Profile& profile, ProcessProfile& process, SightingReader& reader,
           TrainingTime& training, size_t max_kept);

  // These come in the order of their events' starts.
  void AddStep(const Sighting& step);
  void AddSign(Sign sign) { signs_ |= sign; }
  void AddDeviceWork(int64_t step_number, const Interval& work) {
    device_steps_.Add(step_number, work);
  }

  // Whether a step that counts as training is under way, and the number of the latest one.
  bool IsInStep(int64_t now_ps) const { return now_ps < steps_end_ps_; }
  bool IsLatestStep(int64_t number) const { return steps_end_ps_ > 0 && number == latest_number_; }

  void Finish();
  bool hit_limit() const { return hit_limit_; }

 private:
  // The steps of one kind of line.
  struct Series {
    Durations times;
    std::vector<Step> steps;
    std::vector<uint8_t> signs;  // By step, if they were found.
    int64_t cut_ps = 0;
    bool were_found = false;
  };
  // A line's latest step is held back, in case another begins inside it.
  struct HeldStep {
    Step step;
    LineKind kind = LineKind::kScopes;
  };

  void Keep(const HeldStep& held);
  void JoinPartsOfIterations(const std::vector<uint8_t>& signs);
  bool IsFirstStepStartUp() const;

  Profile& profile_;
  ProcessProfile& process_;
  SightingReader& reader_;
  TrainingTime& training_;
  size_t max_kept_;
  DeviceSteps device_steps_{max_kept_};
  std::map<int, HeldStep> held_;  // By track.
  std::map<LineKind, Series> series_;
  uint8_t signs_ = 0;  // Since the last found step began.
  int64_t steps_end_ps_ = 0;
  int64_t latest_number_ = 0;
  bool follows_exit_ = false;  // Any further step is then in another window of a profiler.
  bool hit_limit_ = false;
};

}  // namespace planetrace::report
