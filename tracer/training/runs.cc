#include "tracer/training/runs.h"

namespace planetrace::agent {
namespace {

std::atomic<uint32_t> training_run;
std::atomic<uint64_t> training_run_start_ticks;
uint32_t last_training_run;
__thread uint32_t joined_training_run __attribute__((tls_model("initial-exec")));

}  // namespace

void BeginTrainingRun() {
  training_run_start_ticks = Ticks();
  training_run = ++last_training_run;
}

void EndTrainingRun() { training_run = 0; }

uint32_t TrainingRun() { return training_run.load(std::memory_order_acquire); }

uint64_t TrainingRunStartTicks() { return training_run_start_ticks; }

uint32_t JoinTrainingRun() {
  const uint32_t run = TrainingRun();
  if (run == 0 || !Recording(Source::kTraining)) return 0;
  if (joined_training_run != run) {
    joined_training_run = run;
    for (const Track track : {Track::kSteps, Track::kPhases, Track::kPauses})
      ForgetOpenScopes(track);
  }
  return run;
}

}  // namespace planetrace::agent
