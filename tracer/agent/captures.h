// The captures of this process, and the one buffer that they share. Each goes through these stages
// by itself, in the exchange that abi/messages.h describes:
//
//   kPrepare -> preparing -> prepared -> kStart -> starting -> recording -> kStop -> stopping
//                   |                                 |                                 |
//               kPrepared                          kStarted                          kStopped
//
// A capture leaves preparing, starting and stopping when its tracers have caught up, or when its
// patience runs out. Nothing here waits for that: the control thread calls Advance again and again,
// and passes the time in.
#pragma once

#include <cstdint>
#include <span>

#include "tracer/abi/messages.h"
#include "tracer/agent/name_rotation.h"
#include "tracer/agent/tracer_run.h"
#include "tracer/agent/writer.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

class Captures {
 public:
  // Sends a message to the daemon. `error` is null unless a kPrepare has failed.
  using Answer = void (*)(abi::MessageType type, uint64_t serial, const char* error);
  enum class Ending {
    kClean,   // Nothing is cut off if the process exits afterwards.
    kBroken,  // The process goes on, unrecorded.
  };

  Captures(std::span<TracerRun> runs, Answer answer) : runs_(runs), answer_(answer) {}

  // The daemon's orders. Call Advance after each.

  // With a `memfd`, which stays the caller's, there must be no buffer yet. Without one it is -1.
  // Returns false if it has answered with an error.
  bool Prepare(const abi::Message& request, int memfd, int64_t now_ms);
  void Start(uint64_t serial);
  void Stop(uint64_t serial, bool keep_buffer, int64_t now_ms);

  // Stops every capture and then lets go of the buffer. Those that the daemon had not stopped yet
  // get `loss` as a note.
  void Abandon(const char* loss, Ending ending, int64_t now_ms);

  // Returns whether any capture is still waiting for a tracer or a writer.
  bool Advance(int64_t now_ms);

  // Null while there is no buffer.
  Region* region() const { return region_; }
  bool AnyIsPreparingOrStarting() const;
  // False if the buffer's Header is a capture's account, since there is no room for another then.
  bool HasRoomForAnother() const;

 private:
  enum class Stage { kUnused, kPreparing, kPrepared, kStarting, kRecording, kStopping };

  struct Capture {
    Stage stage = Stage::kUnused;
    uint64_t serial = 0;
    abi::Header* account = nullptr;
    Selection selection;
    int64_t timeout_ms = 0;
    int64_t deadline_ms = 0;  // Of the present stage.
    // The daemon does not always wait for an answer, so an order may come before its stage.
    bool start_is_due = false;
    bool stop_is_due = false;
    bool has_started = false;
    Ending ending = Ending::kClean;
    GracePeriod writers;  // Begun at the stop.
    int64_t writers_deadline_ms = 0;
  };

  uint32_t SlotOf(const Capture& capture) const { return &capture - captures_; }
  Capture* Find(uint64_t serial);
  Capture* FindUnused();
  const char* OpenBuffer(const abi::Message& request, int memfd);
  const char* AddCapture(const abi::Message& request, int64_t now_ms);

  void AdvanceTracer(TracerRun& run, int64_t now_ms);
  // Each returns whether the capture has moved to its next stage.
  bool AdvanceCapture(Capture& capture, int64_t now_ms);
  bool FinishPreparing(Capture& capture, int64_t now_ms);
  bool FinishStarting(Capture& capture, int64_t now_ms);
  bool FinishStopping(Capture& capture, int64_t now_ms);
  void BeginStarting(Capture& capture, int64_t now_ms);
  void BeginStopping(Capture& capture, int64_t now_ms);
  void CheckPythonStacks(const Capture& capture) const;
  void CloseBufferIfUnused();

  static bool Wants(const Capture& capture, const TracerRun& run);
  bool IsPrepared(const Capture& capture, const TracerRun& run) const;
  void PublishUnion() const;
  // `format` has one %s, for the tracer's name.
  void ReportTracerLoss(const Capture& capture, const TracerRun& run, const char* format) const;

  const std::span<TracerRun> runs_;
  const Answer answer_;
  Region* region_ = nullptr;
  NameRotation name_rotation_;
  Capture captures_[abi::kMaxAccounts];
  // The buffer goes once the last capture has stopped.
  bool is_closing_ = false;
  // A daemon that gives out no accounts takes kStopped to mean that the buffer has gone, so it gets
  // its answer only then.
  bool owes_closing_answer_ = false;
  uint64_t closing_serial_ = 0;
};

}  // namespace planetrace::agent

#pragma GCC visibility pop
