// Groups the threads that are at the same place, so that a thousand ranks read as two or three
// stacks, and the odd one stands out.
//
// Peers are the processes of one job that have one role. Their threads are of one kind if both are
// main threads, or have the same name but for its numbers. Threads of one kind are at the same
// place if the job's own code is: that is their Python frames, line for line, or for a thread
// without Python the frames in the program or library that started it, down to any call of gloo or
// NCCL. What libraries do below that, and whether the thread has a core at this instant, differs by
// chance and splits no group.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "client/stacks/last_stacks.h"

namespace planetrace {

// It points into the stacks that it was made from.
struct StackGroup {
  std::vector<const ThreadStack*> threads;
  std::vector<const ThreadStack*> one_per_process;  // Sorted by rank.
  // Has the state, and then the native frames, that most of the threads have.
  const ThreadStack* typical = nullptr;
  bool native_frames_vary = false;
  std::string thread_name;  // With "*" for each number, if the threads' names differ.

  size_t peers = 0;  // How many peers gave stacks, the group's own processes included.
  // It has fewer than half of its peers, and is not just an idle thread that only these have.
  bool is_odd = false;
  // It only waits for work, in the same way in all its peers. A main thread never counts as idle.
  bool is_idle = false;

  const v1::Process& process() const { return *typical->process; }
};

// Jobs with odd groups come first. Within a job, ranks come before workers, odd groups before the
// others, and main threads before the rest.
std::vector<StackGroup> GroupStacks(std::span<const ThreadStack> threads);

}  // namespace planetrace
