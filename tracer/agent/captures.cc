#include "tracer/agent/captures.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "tracer/agent/events.h"
#include "tracer/agent/join_wait.h"
#include "tracer/agent/lifecycle.h"
#include "tracer/agent/lost_ends.h"
#include "tracer/agent/names.h"

namespace planetrace::agent {
namespace {

constexpr int64_t kStartPatienceMs = 1000;
// For the tracers of a capture that is told to stop while they are still attaching.
constexpr int64_t kLastPreparePatienceMs = 500;
static_assert(kLastPreparePatienceMs + kStartPatienceMs + abi::kTracerStopPatienceMs <
              abi::kStoppedPatienceMs);
// For a thread that was preempted in the middle of a record when its capture stopped, and for room
// to write the ends that were lost.
constexpr int64_t kWriterPatienceMs = 200;

constexpr char kStillAttaching[] =
    "the %s tracer was still attaching when the window opened, so its first events are missing: "
    "capture again, or allow it longer with --prepare-timeout";

}  // namespace

bool Captures::Prepare(const abi::Message& request, int memfd, int64_t now_ms) {
  const char* error = memfd >= 0 ? OpenBuffer(request, memfd) : nullptr;
  if (error == nullptr) error = AddCapture(request, now_ms);
  if (error == nullptr) return true;
  if (memfd >= 0 && region_ != nullptr) CloseRegion(*std::exchange(region_, nullptr));
  answer_(abi::MessageType::kPrepared, request.head().serial, error);
  return false;
}

const char* Captures::OpenBuffer(const abi::Message& request, int memfd) {
  region_ = Region::Map(memfd, {.buffer_bytes = request.Number(abi::field::kBufferBytes),
                                .populate = request.Number(abi::field::kPopulate, 1) != 0,
                                .tags_levels = request.Number(abi::field::kTagLevels) != 0});
  if (region_ == nullptr) {
    static char error[160];
    snprintf(error, sizeof error, "it cannot map the buffer (%m): try a smaller --buffer-size");
    return error;
  }
  name_rotation_ = {};
  OpenRegion(*region_);
  return nullptr;
}

const char* Captures::AddCapture(const abi::Message& request, int64_t now_ms) {
  if (region_ == nullptr || is_closing_) {
    return "it has let go of the buffer that this capture was to share: capture again";
  }
  const int64_t number = request.Number(abi::field::kAccount, -1);
  abi::Header* account = number < 0 ? &region_->header() : region_->FindAccount(number);
  Capture* capture = FindUnused();
  if (account == nullptr || capture == nullptr ||
      std::ranges::count(captures_, account, &Capture::account) != 0 ||
      Find(request.head().serial) != nullptr) {
    return "it has no free account for this capture: capture again when another has ended";
  }
  Selection selection{.level = static_cast<int>(request.Number(abi::field::kLevel)),
                      .has_nvtx = request.Number(abi::field::kNvtx, 1) != 0};
  for (const TracerRun& run : runs_) {
    const Tracer& tracer = run.tracer();
    if (!tracer.wanted(request)) continue;
    selection.sources |= BitOf(tracer.source);
    if (tracer.options == nullptr) continue;
    selection.options[static_cast<size_t>(tracer.source)] = tracer.options(request);
  }
  const int64_t timeout_ms = request.Number(abi::field::kTimeoutMs);
  *capture = {.stage = Stage::kPreparing,
              .serial = request.head().serial,
              .account = account,
              .selection = selection,
              .timeout_ms = timeout_ms,
              .deadline_ms = now_ms + timeout_ms};
  region_->accounts().Open(SlotOf(*capture), *account, selection);
  WriteAllNames();
  return nullptr;
}

void Captures::Start(uint64_t serial) {
  if (Capture* capture = Find(serial)) capture->start_is_due = true;
}

void Captures::Stop(uint64_t serial, bool keep_buffer, int64_t now_ms) {
  Capture* const stopped = Find(serial);
  if (stopped != nullptr) {
    // One that was told to start does so first, however briefly, and gets its tracers' first words.
    stopped->stop_is_due = true;
    if (stopped->stage == Stage::kPreparing) {
      stopped->deadline_ms = std::min(stopped->deadline_ms, now_ms + kLastPreparePatienceMs);
    }
    if (!stopped->start_is_due) BeginStopping(*stopped, now_ms);
  }
  if (!keep_buffer && region_ != nullptr && !owes_closing_answer_) {
    is_closing_ = true;
    owes_closing_answer_ = !region_->has_accounts();
    closing_serial_ = serial;
    for (Capture& other : captures_) {
      if (!other.stop_is_due) BeginStopping(other, now_ms);
    }
  }
  if (stopped == nullptr && !(owes_closing_answer_ && serial == closing_serial_)) {
    answer_(abi::MessageType::kStopped, serial, nullptr);
  }
}

void Captures::Abandon(const char* loss, Ending ending, int64_t now_ms) {
  is_closing_ = region_ != nullptr;
  for (Capture& capture : captures_) {
    if (capture.stage == Stage::kUnused || capture.stage == Stage::kStopping) continue;
    if (!capture.stop_is_due) {
      region_->accounts().AddNoteTo(SlotOf(capture), abi::NoteKind::kLoss, loss);
      capture.ending = ending;
    }
    BeginStopping(capture, now_ms);
  }
}

bool Captures::Advance(int64_t now_ms) {
  WriteLostEnds();
  for (const Capture& capture : captures_) CheckPythonStacks(capture);
  for (bool has_moved = true; has_moved;) {
    has_moved = false;
    for (TracerRun& run : runs_) AdvanceTracer(run, now_ms);
    for (Capture& capture : captures_) has_moved |= AdvanceCapture(capture, now_ms);
  }
  CloseBufferIfUnused();
  if (region_ != nullptr) name_rotation_.Advance(*region_, now_ms);
  return AnyIsPreparingOrStarting() ||
         std::ranges::count(captures_, Stage::kStopping, &Capture::stage) != 0;
}

void Captures::AdvanceTracer(TracerRun& run, int64_t now_ms) {
  const Source source = run.tracer().source;
  TracerDemand demand{.timeout_ms = kNeverMs};
  for (const Capture& capture : captures_) {
    if (!Wants(capture, run)) continue;
    if (capture.has_started) demand.started |= CaptureIn(SlotOf(capture));
    if (capture.stage == Stage::kStopping) continue;
    demand.wanting |= CaptureIn(SlotOf(capture));
    demand.options |= capture.selection.options[static_cast<size_t>(source)];
    demand.timeout_ms = std::min(demand.timeout_ms, capture.timeout_ms);
  }

  // The record's time must be before the tracer's next start. If the buffer is about to go, nobody
  // needs it.
  run.NoticeProgress();
  if (run.TakeOwedStopRecord() && region_ != nullptr && region_->has_accounts() && !is_closing_) {
    constexpr abi::RecordType kType = abi::RecordType::kTracerStopped;
    const auto id = static_cast<uint64_t>(source);
    if (!Emit(kType, Track::kScopes, {}, id)) KeepLostEnd(kType, id, region_->generation());
    region_->accounts().ForgetDrops(source);
  }

  using Health = TracerRun::Health;
  const Health health =
      run.Advance(demand, region_ != nullptr ? &region_->accounts() : nullptr, now_ms);
  if (health == Health::kWell) return;
  ForEachSlot(demand.wanting, [&](uint32_t slot) {
    Capture& capture = captures_[slot];
    capture.selection.sources &= ~BitOf(source);
    if (health == Health::kHangs) {
      ReportTracerLoss(capture, run,
                       "the %s tracer still hangs from an earlier capture: restart the job");
    } else if (health == Health::kHasNoThread) {
      ReportTracerLoss(capture, run,
                       "the %s tracer could not start a thread: raise the job's limit on them");
    }
  });
}

bool Captures::AdvanceCapture(Capture& capture, int64_t now_ms) {
  switch (capture.stage) {
    case Stage::kUnused:
      return false;
    case Stage::kPreparing:
      return FinishPreparing(capture, now_ms);
    case Stage::kPrepared:
      if (capture.start_is_due) BeginStarting(capture, now_ms);
      return capture.start_is_due;
    case Stage::kStarting:
      return FinishStarting(capture, now_ms);
    case Stage::kRecording:
      if (capture.stop_is_due) BeginStopping(capture, now_ms);
      return capture.stop_is_due;
    case Stage::kStopping:
      return FinishStopping(capture, now_ms);
  }
  return false;
}

bool Captures::FinishPreparing(Capture& capture, int64_t now_ms) {
  for (const TracerRun& run : runs_) {
    if (Wants(capture, run) && !IsPrepared(capture, run) && now_ms < capture.deadline_ms) {
      return false;
    }
  }
  capture.stage = Stage::kPrepared;
  answer_(abi::MessageType::kPrepared, capture.serial, nullptr);
  return true;
}

void Captures::BeginStarting(Capture& capture, int64_t now_ms) {
  capture.stage = Stage::kStarting;
  capture.has_started = true;
  capture.deadline_ms = now_ms + kStartPatienceMs;
  capture.account->started_ticks = Ticks();
  region_->accounts().MarkStarted(SlotOf(capture));
  PublishUnion();
  for (const TracerRun& run : runs_) {
    if (Wants(capture, run) && !IsPrepared(capture, run)) {
      ReportTracerLoss(capture, run, kStillAttaching);
    }
  }
}

bool Captures::FinishStarting(Capture& capture, int64_t now_ms) {
  // A tracer that is still attaching has had its time, and is not waited for again.
  for (const TracerRun& run : runs_) {
    if (Wants(capture, run) && IsPrepared(capture, run) && !run.IsRecording() &&
        now_ms < capture.deadline_ms) {
      return false;
    }
  }
  for (const TracerRun& run : runs_) {
    if (Wants(capture, run) && !run.WasToldToStart()) {
      ReportTracerLoss(capture, run, kStillAttaching);
    }
  }
  if (JobGaveUpWaitingToJoin()) {
    region_->accounts().AddNoteTo(SlotOf(capture), abi::NoteKind::kLoss,
                                  "it started in mid-capture and was slow to join, so its first "
                                  "events are missing: give the daemon more CPU");
  }
  capture.stage = Stage::kRecording;
  CheckPythonStacks(capture);
  capture.account->tracers_started = 1;
  answer_(abi::MessageType::kStarted, capture.serial, nullptr);
  return true;
}

void Captures::BeginStopping(Capture& capture, int64_t now_ms) {
  if (capture.stage == Stage::kUnused || capture.stage == Stage::kStopping) return;
  CheckPythonStacks(capture);
  capture.stage = Stage::kStopping;
  capture.deadline_ms = now_ms + abi::kTracerStopPatienceMs;
  PublishUnion();
  capture.writers.Begin();
  capture.writers_deadline_ms = now_ms + kWriterPatienceMs;
}

// The Python tracer reads the stacks only when it starts. A call that was dropped since then, and
// is still open, is missing from them.
void Captures::CheckPythonStacks(const Capture& capture) const {
  if (capture.stage != Stage::kRecording ||
      (capture.selection.sources & BitOf(Source::kPython)) == 0 ||
      !region_->accounts().HasDroppedBefore(Source::kPython, capture.account->start_ticks)) {
    return;
  }
  region_->accounts().AddNoteTo(SlotOf(capture), abi::NoteKind::kLoss,
                                "its Python stacks may lack calls that were dropped before the "
                                "window opened: capture again once no other --python capture runs");
}

bool Captures::FinishStopping(Capture& capture, int64_t now_ms) {
  const uint32_t slot = SlotOf(capture);
  const bool records_are_finished = capture.writers.IsOver();
  const bool ends_are_written = WriteLostEnds();
  if (!(records_are_finished && ends_are_written) && now_ms < capture.writers_deadline_ms) {
    return false;
  }
  for (const TracerRun& run : runs_) {
    if (run.HasMember(slot) && now_ms < capture.deadline_ms) return false;
  }
  for (TracerRun& run : runs_) {
    if (!run.HasMember(slot)) continue;
    run.RemoveMember(slot);
    ReportTracerLoss(capture, run,
                     "the %s tracer did not stop in time, so its last events may be missing");
  }
  // These are remarks, since the event in question is as likely to be one from after the window.
  if (capture.has_started && !records_are_finished) {
    region_->accounts().AddNoteTo(
        slot, abi::NoteKind::kRemark,
        "a thread was held up in the middle of an event at the stop, so that event may be missing");
  }
  if (capture.has_started && !ends_are_written) {
    region_->accounts().AddNoteTo(
        slot, abi::NoteKind::kRemark,
        "its buffer was full at the stop, so an event may be shown as open although it had ended");
  }
  WriteAllNames();
  // Nothing is missing now, even if the process exits before it can answer the daemon.
  if (capture.ending == Ending::kClean) capture.account->exited = 1;
  region_->accounts().Close(slot);
  const uint64_t serial = std::exchange(capture, {}).serial;
  if (!owes_closing_answer_ || serial != closing_serial_) {
    answer_(abi::MessageType::kStopped, serial, nullptr);
  }
  return true;
}

void Captures::CloseBufferIfUnused() {
  const auto is_unused = [](const Capture& capture) { return capture.stage == Stage::kUnused; };
  if (!is_closing_ || !std::ranges::all_of(captures_, is_unused)) return;
  CloseRegion(*std::exchange(region_, nullptr));
  is_closing_ = false;
  if (std::exchange(owes_closing_answer_, false)) {
    answer_(abi::MessageType::kStopped, closing_serial_, nullptr);
  }
}

bool Captures::AnyIsPreparingOrStarting() const {
  return std::ranges::any_of(captures_, [](const Capture& capture) {
    return capture.stage == Stage::kPreparing || capture.stage == Stage::kStarting;
  });
}

bool Captures::HasRoomForAnother() const { return region_ == nullptr || region_->has_accounts(); }

Captures::Capture* Captures::FindUnused() {
  for (Capture& capture : captures_) {
    const auto addresses_it = [&](const TracerRun& run) {
      return run.MayStillAddress(SlotOf(capture));
    };
    if (capture.stage == Stage::kUnused && std::ranges::none_of(runs_, addresses_it))
      return &capture;
  }
  return nullptr;
}

Captures::Capture* Captures::Find(uint64_t serial) {
  for (Capture& capture : captures_) {
    if (capture.stage != Stage::kUnused && capture.serial == serial) return &capture;
  }
  return nullptr;
}

bool Captures::Wants(const Capture& capture, const TracerRun& run) {
  return (capture.selection.sources & BitOf(run.tracer().source)) != 0;
}

bool Captures::IsPrepared(const Capture& capture, const TracerRun& run) const {
  return run.IsPreparedFor(SlotOf(capture),
                           capture.selection.options[static_cast<size_t>(run.tracer().source)]);
}

void Captures::PublishUnion() const {
  int level = 0;
  uint32_t sources = 0;
  bool has_nvtx = false;
  for (const Capture& capture : captures_) {
    if (!capture.has_started || capture.stage == Stage::kStopping) continue;
    level = std::max(level, capture.selection.level);
    sources |= capture.selection.sources;
    has_nvtx |= capture.selection.has_nvtx;
  }
  active.has_nvtx = has_nvtx;
  active.sources = sources;
  SetCaptureLevel(level);
}

void Captures::ReportTracerLoss(const Capture& capture, const TracerRun& run,
                                const char* format) const {
  char text[sizeof(abi::Note::text)];
  snprintf(text, sizeof text, format, run.tracer().name);
  region_->accounts().AddNoteTo(SlotOf(capture), abi::NoteKind::kLoss, text);
}

}  // namespace planetrace::agent
