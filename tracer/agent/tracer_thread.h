#pragma once

#include <atomic>
#include <cstdint>

#include "tracer/agent/system.h"
#include "tracer/agent/tracers.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// The thread that calls one tracer's steps. The control thread hands it a step at a time, and looks
// later whether that is done.
class TracerThread {
 public:
  enum class Step : uint32_t {
    kNoThread,
    kNone,  // The thread has done the last step that it was given.
    kPrepare,
    kConfigure,
    kStart,
    kPause,
    kFlush,
    kStop,
  };
  // Starts a thread that calls Serve. False on failure. A test starts none, and calls DoStep
  // itself.
  using Starter = bool (*)(TracerThread& thread);

  constexpr TracerThread(const Tracer& tracer, Starter starter)
      : tracer_(tracer), starter_(starter) {}

  const Tracer& tracer() const { return tracer_; }
  Step step() const { return step_.Get(); }

  // Begins with kPrepare. False if no thread could be started.
  bool Launch(uint32_t options, int64_t timeout_ms);
  // Only while the step is kNone. `stopping` is for kFlush.
  void Order(Step step, uint32_t options, CaptureSet stopping);
  // At any time, from any thread. The thread finishes the step that it is in, stops the tracer and
  // ends.
  void OrderStop();
  bool AwaitEnd(int64_t deadline_ms) const;
  // For a tracer that never blocks, in the place of its thread: does its step, or else a tick
  // if one is due.
  void ServeOnce(int64_t now_ms);
  void ResetAfterFork() { step_.Set(Step::kNoThread); }

  // The thread's own side.
  void Serve();
  // False once the tracer has stopped.
  bool DoStep();

 private:
  // False if an order came first.
  bool AwaitTick() const;

  const Tracer& tracer_;
  const Starter starter_;
  Watched<Step> step_;

  // What goes with a step.
  std::atomic<uint32_t> options_ = 0;
  std::atomic<CaptureSet> stopping_ = 0;
  int64_t timeout_ms_ = 0;

  // The thread's own, while there is one.
  bool has_prepared_ = false;
  uint32_t configured_options_ = 0;
  int64_t tick_due_ms_ = 0;  // For ServeOnce.
};

// Counts the steps that all tracers have finished. The control thread can sleep until it changes.
extern Watched<uint32_t> finished_tracer_steps;

}  // namespace planetrace::agent

#pragma GCC visibility pop
