#pragma once

namespace planetrace::stacks {

// For a thread that does nothing but sample: asks the kernel to wake it on time, even on a busy
// core. A sampler that has to wait gets the core when the job blocks, and so finds the job blocked
// too often. This takes no privilege, and gives the thread no larger share of the core.
void AskForPromptWakeUps();

}  // namespace planetrace::stacks
