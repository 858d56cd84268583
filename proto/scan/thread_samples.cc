#include "proto/scan/thread_samples.h"

namespace planetrace::report {
namespace {

// A torn read or a missed tick leaves a gap between rows. A stay goes on across a short one.
constexpr int64_t kMaxGapInStayPs = 100'000'000'000;
// The sampler and the call hooks do not start and stop at the same instant. If no more than this
// share of a thread's samples lies outside its timed calls, the calls alone give its times.
constexpr double kMaxIgnoredUntimedShare = 0.1;

// The innermost Python frame, whose id stands for the running lines of all the stack's frames.
StackId PythonPartOf(const SampledStacks& stacks, StackId stack) {
  constexpr int kMaxNativeFrames = 1024;
  for (int i = 0; i < kMaxNativeFrames && stacks[stack].is_native; ++i)
    stack = stacks[stack].caller;
  return stack;
}

}  // namespace

void ThreadSamples::AddRow(const SampledStacks& stacks, const StackAndState& key, Interval time,
                           double samples, int64_t long_ps) {
  // Rows overlap only in a damaged session.
  time.start_ps = std::max(time.start_ps, stay_.end_ps);
  if (time.ps() <= 0) return;
  CloseRow();
  row_ = {key, time, samples, time.OverlapPs(timed_.start_ps, timed_.end_ps)};

  if (stay_.stack == kNoStack || stacks[stay_.stack].functions != stacks[key.stack].functions ||
      time.start_ps - stay_.end_ps > kMaxGapInStayPs) {
    stay_ = {time, key.stack};
  }
  stay_.is_on_one_line =
      stay_.is_on_one_line && PythonPartOf(stacks, stay_.stack) == PythonPartOf(stacks, key.stack);
  stay_.is_ever_blocked = stay_.is_ever_blocked || key.activity == ThreadActivity::kBlocked;
  stay_.end_ps = time.end_ps;
  stay_.stack = key.stack;
  if (stay_.ps() >= long_ps) last_long_stay_ = stay_;
}

void ThreadSamples::CloseRow() {
  if (!row_) return;
  const OpenRow row = *std::exchange(row_, std::nullopt);
  SampledTime& sum = EntryOf(times_, row.key);
  sum.ns += ToNs(row.time.ps());
  sum.timed_ns += ToNs(row.timed_ps);
  sum.compared_ns += ToNs(row.time.OverlapPs(compared_from_ps_, INT64_MAX));
  sum.samples += row.samples;
}

void ThreadSamples::CompareFrom(int64_t now_ps) {
  compared_from_ps_ = now_ps;
  for (auto& [key, time] : times_) time.compared_ns = 0;
}

void ThreadSamples::Finish(bool has_history) {
  CloseRow();
  if (has_history) return;
  double ns = 0;
  double untimed_ns = 0;
  for (const auto& [key, time] : times_) {
    ns += time.ns;
    untimed_ns += time.untimed_ns();
  }
  if (untimed_ns > kMaxIgnoredUntimedShare * ns) return;
  for (auto& [key, time] : times_) time.timed_ns = time.ns;
}

}  // namespace planetrace::report
