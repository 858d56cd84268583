#include "tracer/agent/tracer_run.h"

namespace planetrace::agent {

TracerRun::Health TracerRun::Advance(const TracerDemand& demand, Accounts* accounts,
                                     int64_t now_ms) {
  if (step_ == Step::kNoThread && demand.wanting != 0) {
    if (const Health health = Launch(demand, *accounts); health != Health::kWell) return health;
  } else if (step_ != Step::kNoThread && step_ != Step::kStop) {
    if (demand.wanting == 0) {
      thread_.OrderStop();
      step_ = Step::kStop;
      stop_deadline_ms_ = now_ms + abi::kTracerStopPatienceMs;
    } else {
      // A capture that stops without having started has no events to wait for.
      members_ = demand.wanting | (members_ & demand.started);
      OrderNextStep(demand);
    }
  }
  if (accounts != nullptr) accounts->SetListeners(tracer().source, members_);
  if (tracer().never_blocks) thread_.ServeOnce(now_ms);
  return Hangs(now_ms) ? Health::kHangs : Health::kWell;
}

void TracerRun::NoticeProgress() {
  const Step now = thread_.step();
  if (now == step_) return;
  if (now == Step::kNoThread) {
    ForgetRun();
    owes_stop_record_ = !is_retired_;  // The process's exit ends all that is open anyway.
  } else if (now == Step::kNone) {
    if (step_ == Step::kPause) owes_stop_record_ = true;
    members_ &= ~being_flushed_;
    being_flushed_ = 0;
    options_ = ordered_options_;
    is_prepared_ = true;
    step_ = Step::kNone;
  }
}

TracerRun::Health TracerRun::Launch(const TracerDemand& demand, Accounts& accounts) {
  if (is_retired_) return Health::kRetired;
  // The new members must hear all that this run says, and nothing that the last one said.
  accounts.ForgetLastingNotes(tracer().source);
  accounts.SetListeners(tracer().source, demand.wanting);
  if (!thread_.Launch(demand.options, demand.timeout_ms)) return Health::kHasNoThread;
  step_ = Step::kPrepare;
  members_ = demand.wanting;
  ordered_options_ = demand.options;
  return Health::kWell;
}

void TracerRun::OrderNextStep(const TracerDemand& demand) {
  const bool should_record = (demand.wanting & demand.started) != 0;
  // Steps that a tracer lacks are taken here, so that they never queue behind a slow one.
  if (is_prepared_ && tracer().start == nullptr) is_started_ = should_record;
  if (is_prepared_ && tracer().flush == nullptr) members_ = demand.wanting;
  if (step_ != Step::kNone) return;

  if (is_started_ != should_record) {
    is_started_ = should_record;
    Order(should_record ? Step::kStart : Step::kPause, demand.options);
  } else if (members_ != demand.wanting) {
    being_flushed_ = members_ & ~demand.wanting;
    Order(Step::kFlush, demand.options);
  } else if (options_ != demand.options) {
    Order(Step::kConfigure, demand.options);
  }
}

void TracerRun::Order(Step step, uint32_t options) {
  step_ = step;
  ordered_options_ = options;
  thread_.Order(step, options, being_flushed_);
}

bool TracerRun::IsPreparedFor(uint32_t slot, uint32_t options) const {
  return HasMember(slot) && is_prepared_ && (options & ~(options_ & ordered_options_)) == 0;
}

void TracerRun::RemoveMember(uint32_t slot) { members_ &= ~CaptureIn(slot); }

bool TracerRun::Retire(int64_t deadline_ms) {
  is_retired_ = true;
  thread_.OrderStop();
  return thread_.AwaitEnd(deadline_ms);
}

void TracerRun::ForgetRun() {
  step_ = Step::kNoThread;
  members_ = being_flushed_ = 0;
  options_ = ordered_options_ = 0;
  is_prepared_ = is_started_ = false;
}

void TracerRun::ResetAfterFork() {
  thread_.ResetAfterFork();
  ForgetRun();
  is_retired_ = owes_stop_record_ = false;
}

}  // namespace planetrace::agent
