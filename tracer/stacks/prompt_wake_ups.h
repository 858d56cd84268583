#pragma once

#include <optional>

namespace planetrace::stacks {

// For a thread that does nothing but sample: asks the kernel to wake it on time, even on a busy
// core. A sampler that has to wait gets the core when the job blocks, and so finds the job blocked
// too often. This takes no privilege, and gives the thread no larger share of the core.
//
// Ask only while it matters. On a machine that is short of cores, a hundred threads which all go
// first keep the others waiting for tenths of a second.
class PromptWakeUps {
 public:
  PromptWakeUps();
  void Set(bool is_prompt);

 private:
  bool is_prompt_ = false;
  std::optional<bool> may_call_;  // Whether seccomp lets the thread make the calls.
};

}  // namespace planetrace::stacks
