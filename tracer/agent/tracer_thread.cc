#include "tracer/agent/tracer_thread.h"

#include <utility>

namespace planetrace::agent {

Watched<uint32_t> finished_tracer_steps;

namespace {

constexpr int64_t kTracerTickMs = 100;

template <typename... Parameters, typename... Arguments>
void CallIfSet(void (*function)(Parameters...), const Arguments&... arguments) {
  if (function != nullptr) function(arguments...);
}

}  // namespace

bool TracerThread::Launch(uint32_t options, int64_t timeout_ms) {
  options_ = options;
  timeout_ms_ = timeout_ms;
  has_prepared_ = false;
  step_.Set(Step::kPrepare);
  if (tracer_.never_blocks || starter_(*this)) return true;
  step_.Set(Step::kNoThread);
  return false;
}

void TracerThread::Order(Step step, uint32_t options, CaptureSet stopping) {
  options_ = options;
  stopping_ = stopping;
  step_.Replace(Step::kNone, step);  // It fails if the process's exit has ordered a stop.
}

void TracerThread::OrderStop() {
  for (Step seen = step(); seen != Step::kNoThread && !step_.Replace(seen, Step::kStop);) {
    seen = step();
  }
}

bool TracerThread::AwaitEnd(int64_t deadline_ms) const {
  return step_.WaitUntil([](Step now) { return now == Step::kNoThread; }, deadline_ms);
}

void TracerThread::Serve() {
  while (DoStep()) {
    while (AwaitTick()) CallIfSet(tracer_.tick);
  }
}

void TracerThread::ServeOnce(int64_t now_ms) {
  if (step() == Step::kNoThread || (step() == Step::kNone && now_ms < tick_due_ms_)) return;
  tick_due_ms_ = now_ms + kTracerTickMs;
  if (step() == Step::kNone) {
    CallIfSet(tracer_.tick);
  } else {
    DoStep();
  }
}

bool TracerThread::AwaitTick() const {
  constexpr int64_t kSecondNs = 1'000'000'000;
  if (tracer_.ns_until_tick == nullptr) {
    return !step_.WaitUntil([](Step now) { return now != Step::kNone; }, NowMs() + kTracerTickMs);
  }
  const int64_t due_ns = abi::ReadClockNs(CLOCK_MONOTONIC) + tracer_.ns_until_tick();
  while (step() == Step::kNone) {
    const int64_t left_ns = due_ns - abi::ReadClockNs(CLOCK_MONOTONIC);
    if (left_ns <= 0) return true;
    step_.SleepWhile(Step::kNone, {left_ns / kSecondNs, left_ns % kSecondNs});
  }
  return false;
}

bool TracerThread::DoStep() {
  const Step current = step();
  const uint32_t options = options_;
  if (std::exchange(configured_options_, options) != options || !has_prepared_) {
    CallIfSet(tracer_.configure, options);
  }
  // A stop may have replaced kPrepare, and a tracer counts on `prepare` coming first.
  if (!std::exchange(has_prepared_, true)) CallIfSet(tracer_.prepare, timeout_ms_);
  if (current == Step::kStart) CallIfSet(tracer_.start);
  if (current == Step::kPause) CallIfSet(tracer_.pause);
  if (current == Step::kFlush) {
    Audience stopping(tracer_.source);
    stopping.among = stopping_;
    CallIfSet(tracer_.flush, stopping);
  }
  const bool stops = current == Step::kStop;
  if (stops) CallIfSet(tracer_.stop);
  step_.Replace(current, stops ? Step::kNoThread : Step::kNone);
  finished_tracer_steps.Add(1);
  return !stops;
}

}  // namespace planetrace::agent
