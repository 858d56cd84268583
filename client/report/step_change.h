// Measures how much slower the steps of one run are than those of another, and how much of that
// noise could explain.
//
// Neighbouring steps are alike, and now and then one takes many times as long, so the usual error
// of a mean would be far too small. Instead:
//
// 1. Both runs are cut into stretches of the same number of steps, ten or more for the shorter run.
// 2. The slowest fifth of each run's stretches is left out, and with it warm-up and lone stalls.
//    The mean of the rest is the run's step time. A cost that comes every few steps stays in it.
// 3. Its error comes from how much the stretches differ, widened if neighbours are alike.
// 4. A new run that slows down part way differs from itself, which is no noise. So its error is
//    taken from the differences between neighbours alone, but is never less than the baseline's
//    would be at its length.
//
// With 100 steps of 100 ms that vary by 3 ms, a stretch has 10 steps and varies by 1 ms. The noise
// comes to about 1.5%, so a change of 6% is beyond it and one of 1% is not.
#pragma once

#include <span>

namespace planetrace::report {

struct StepChange {
  double ns = 0;  // The step times of 2. above.
  double baseline_ns = 0;
  double change = 0;  // 0.05 is 5% slower.
  double noise = 0;   // Two runs of the same job differ by more in about one case of a hundred.
};

// Each run is its steps' lengths in order. It needs analysis::kEnoughSteps, and none may be 0.
StepChange MeasureStepChange(std::span<const double> baseline_ns, std::span<const double> ns);

}  // namespace planetrace::report
