#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

#include "tracer/agent/accounts.h"
#include "tracer/agent/tracer_thread.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// What all captures together ask of one tracer just now.
struct TracerDemand {
  CaptureSet wanting = 0;  // Those that want it and are not stopping.
  CaptureSet started = 0;  // Those that have started, whether or not they are stopping.
  uint32_t options = 0;    // The union over `wanting`.
  int64_t timeout_ms = 0;  // The shortest time that one of `wanting` allows for preparing.
};

// Takes one tracer through the steps of tracers.h, as captures come and go. The captures that a run
// works for are its members. All but the last four methods are for the control thread.
class TracerRun {
 public:
  enum class Health {
    kWell,
    kHasNoThread,  // None could be started.
    kHangs,        // It has not stopped in time, so no capture should wait for it.
    kRetired,      // The process is exiting.
  };

  constexpr TracerRun(const Tracer& tracer, TracerThread::Starter starter)
      : thread_(tracer, starter) {}

  // Looks whether the tracer has finished its step. Call it before Advance.
  void NoticeProgress();
  // Gives the tracer its next step, if it is free for one. It never waits. `accounts` is null while
  // there is no buffer, and then nothing may be wanted.
  Health Advance(const TracerDemand& demand, Accounts* accounts, int64_t now_ms);

  bool IsPreparedFor(uint32_t slot, uint32_t options) const;
  bool WasToldToStart() const { return is_started_; }
  bool IsRecording() const { return is_started_ && step_ != Step::kStart; }
  bool Hangs(int64_t now_ms) const { return step_ == Step::kStop && now_ms >= stop_deadline_ms_; }
  // A stopping capture stays a member until the tracer has flushed for it, or has stopped.
  bool HasMember(uint32_t slot) const { return (members_ & CaptureIn(slot)) != 0; }
  void RemoveMember(uint32_t slot);
  // A flush that has outlasted its capture may still address notes to that capture's slot.
  bool MayStillAddress(uint32_t slot) const { return (being_flushed_ & CaptureIn(slot)) != 0; }

  // Whether the tracer has stopped or paused, and the daemon has yet to be told. True only once.
  bool TakeOwedStopRecord() { return std::exchange(owes_stop_record_, false); }

  const Tracer& tracer() const { return thread_.tracer(); }
  bool StopIsOrdered() const { return thread_.step() == Step::kStop; }
  // For the process's exit: stops the tracer for good. False if `deadline_ms` came first.
  bool Retire(int64_t deadline_ms);
  void ResetAfterFork();

 private:
  using Step = TracerThread::Step;

  Health Launch(const TracerDemand& demand, Accounts& accounts);
  void OrderNextStep(const TracerDemand& demand);
  void Order(Step step, uint32_t options);
  void ForgetRun();

  TracerThread thread_;
  std::atomic<bool> is_retired_ = false;
  Step step_ = Step::kNoThread;  // What the thread was last seen or told to be doing.
  CaptureSet members_ = 0;
  CaptureSet being_flushed_ = 0;
  uint32_t ordered_options_ = 0;
  uint32_t options_ = 0;  // Those that are in effect.
  bool is_prepared_ = false;
  bool is_started_ = false;
  bool owes_stop_record_ = false;
  int64_t stop_deadline_ms_ = 0;
};

}  // namespace planetrace::agent

#pragma GCC visibility pop
