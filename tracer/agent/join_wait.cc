#include "tracer/agent/join_wait.h"

#include <algorithm>

#include "tracer/agent/connection.h"
#include "tracer/agent/identity.h"
#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

// A few milliseconds is usual.
constexpr int64_t kJoinPatienceMs = 1000;
constexpr int64_t kLongestJoinWaitMs = 60'000;

// The wait is over once the first has passed the second. Only the control thread raises the first,
// so it does not matter whether it does so before or after the job begins to wait.
Watched<uint32_t> first_unanswered_version;
std::atomic<uint32_t> awaited_version;

std::atomic<int64_t> join_deadline_ms;  // 0 if the job does not wait.
std::atomic<bool> job_gave_up_waiting;

void ArmJoinWait(int64_t wait_ms) {
  job_gave_up_waiting = false;
  awaited_version = IdentityVersion();
  join_deadline_ms = wait_ms <= 0 ? 0 : NowMs() + std::min(wait_ms, kLongestJoinWaitMs);
}

}  // namespace

void ExpectFirstCapture(int64_t wait_ms) {
  first_unanswered_version.Set(0);
  ArmJoinWait(wait_ms <= 0 && CaptureIsRunning() ? kJoinPatienceMs : wait_ms);
}

bool ExpectCaptureOfNewRank() {
  const KeepErrno keep_errno;
  if (!TakeRankChange() || !CaptureIsRunning()) return false;
  ArmJoinWait(kJoinPatienceMs);
  return true;
}

void AwaitCaptures() {
  const int64_t deadline_ms = join_deadline_ms;
  const auto is_answered = [](uint32_t unanswered) { return unanswered > awaited_version; };
  if (deadline_ms != 0 && !first_unanswered_version.WaitUntil(is_answered, deadline_ms)) {
    job_gave_up_waiting = true;
  }
}

void ResetJoinWaitAfterFork() { join_deadline_ms = 0; }

void EndJoinWait(uint32_t identity_version) {
  if (first_unanswered_version.Get() > identity_version) return;
  first_unanswered_version.Set(identity_version + 1);
}

bool JobWaitsToJoin() { return join_deadline_ms != 0; }

bool JobIsWaitingToJoin() {
  return NowMs() < join_deadline_ms && first_unanswered_version.Get() <= awaited_version;
}

bool JobGaveUpWaitingToJoin() {
  return job_gave_up_waiting && first_unanswered_version.Get() <= awaited_version;
}

}  // namespace planetrace::agent
