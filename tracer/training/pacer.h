// Finds a loop's iterations from its calls of optimizers, or of jitted functions.
//
// One callee is the pacer: a step runs from the end of one of its calls to the end of the next,
// whatever the others do in between. The first callee that is seen is the pacer. Another takes over
// if it runs twice within one step, since the pacer then does not run in every iteration. With `|`
// for the start of a step:
//
//   two optimizers, or a GAN          A| B A| B A| B
//   B in every second iteration       A| A| B A| A| B
//   the same, first seen at a B       B| A A| B A| A|     The first step is not one iteration.
//
// The outcome depends on the order of the calls alone, so ranks that run the same code agree.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace planetrace::agent {

// The same for every call of one optimizer or function, and never 0.
using CalleeId = uint64_t;

class Pacer {
 public:
  enum class Outcome {
    kSameStep,
    kNextStep,
    kNewPacer,  // The next step begins, but the one that ends was not one iteration.
  };

  // For the end of a call.
  Outcome OnCall(CalleeId callee) {
    const bool is_pacer = pacer_ == 0 || pacer_ == callee;
    CalleeId* const end = others_ + std::min(other_count_, kRemembered);
    if (!is_pacer && std::find(others_, end, callee) == end) {
      // The last place is renewed ever more rarely. So a callee that repeats is noticed in the end,
      // however many others come between its calls, or came before them.
      if (other_count_ < kRemembered || std::has_single_bit(other_count_)) {
        others_[std::min(other_count_, kRemembered - 1)] = callee;
      }
      ++other_count_;
      return Outcome::kSameStep;
    }
    steps_of_pacer_ = is_pacer ? steps_of_pacer_ + 1 : 1;
    pacer_ = callee;
    other_count_ = 0;
    ++steps_;
    return is_pacer ? Outcome::kNextStep : Outcome::kNewPacer;
  }

  // How many steps have ended, which is the number of the one under way.
  int64_t steps() const { return steps_; }
  // How many of them in a row the present pacer has ended.
  int64_t steps_of_pacer() const { return steps_of_pacer_; }

 private:
  static constexpr uint64_t kRemembered = 8;

  CalleeId pacer_ = 0;
  CalleeId others_[kRemembered] = {};  // Some of those that have run in the present step.
  uint64_t other_count_ = 0;
  int64_t steps_ = 0;
  int64_t steps_of_pacer_ = 0;
};

}  // namespace planetrace::agent
