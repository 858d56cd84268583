#include "tracer/stacks/prompt_wake_ups.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <utility>

#include "tracer/stacks/seccomp_probe.h"

namespace planetrace::stacks {
namespace {

// The first version of the kernel's struct sched_attr, which glibc declares only from 2.41.
struct SchedulingAttributes {
  uint32_t size;
  uint32_t policy;
  uint64_t flags;
  int32_t nice;
  uint32_t priority;
  uint64_t runtime_ns;
  uint64_t deadline_ns;
  uint64_t period_ns;
};

}  // namespace

PromptWakeUps::PromptWakeUps() {
  // With slack, the kernel would rather fire our timer together with one of the job's.
  prctl(PR_SET_TIMERSLACK, 1);
}

// Since Linux 6.6, a thread that wakes waits for the running one to use up its time slice. Since
// 6.12 it does not if it has asked for a shorter slice itself. Earlier kernels ignore the request.
void PromptWakeUps::Set(bool is_prompt) {
  constexpr uint64_t kSliceNs = 300'000;
  if (std::exchange(is_prompt_, is_prompt) == is_prompt) return;
  if (!may_call_) {
    may_call_ = SurvivesSystemCall(SYS_sched_getattr) && SurvivesSystemCall(SYS_sched_setattr);
  }
  SchedulingAttributes attributes{};
  if (!*may_call_ || syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0 ||
      (attributes.policy != SCHED_OTHER && attributes.policy != SCHED_BATCH)) {
    return;
  }
  attributes.policy = SCHED_OTHER;                   // A batch thread never preempts another.
  attributes.runtime_ns = is_prompt ? kSliceNs : 0;  // 0 stands for the usual slice.
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace planetrace::stacks
