// A step, phase or compilation, which is followed whether or not anything records.
//
// A capture that starts in the middle of one must show it, even if its thread is hung. So the
// thread keeps a description of it where the tracer's thread can read that, and write it as a range
// whose start is cut. Neither thread ever waits for the other:
//
//                 Open, with no run              Announce
//   (closed) ----------------------> (unwritten) --------> (written as a range)
//       |         Open, in a run                               ^
//       +--------------------------> (written as a scope) -----+  Announce, in a later run
//
// Close leads back from any of them, and ends whatever the present run has written.
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

#include "tracer/agent/events.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// What an event's record says. All pointers are to constants, and null ones are left out.
struct EventDescription {
  // Keeps the start of a text that is too long, in whole characters.
  void SetText(std::string_view value);

  const char* name = nullptr;        // If it is null, `text` is the name.
  const char* number_key = nullptr;  // For a step it is null, and `number` is the step's.
  int64_t number = -1;               // Left out if it is negative, except for a step.
  struct Label {
    const char* key = nullptr;
    const char* value = nullptr;
  } labels[2];
  const char* text_key = nullptr;
  char text[128] = "";
};

class LoopEvent {
 public:
  // These three are for the thread whose event it is.
  bool is_open() const { return (state_.load(std::memory_order_relaxed) & kFormMask) != kClosed; }
  // It must be closed.
  void Open(Track track, const EventDescription& description);
  // Does nothing if it is closed. `args` are lost if the event was written as a range.
  void Close(Track track, Args args = {});

  // For the tracer's thread: writes the event if it is open, and this run has not yet done so.
  void Announce(Track track, uint32_t thread_id);

  // For the child of a fork, in which nothing of the parent's is open.
  void Forget() { state_ = kClosed; }

 private:
  // The state holds, from the top: the run that wrote the event or 0, how often it has been opened,
  // and one of these.
  enum Form : uint64_t { kClosed, kScope, kRange, kFormMask };
  static constexpr int kRunShift = 32;
  static constexpr uint64_t kOpeningsMask = (uint64_t{1} << kRunShift) - 1 - kFormMask;
  static constexpr size_t kWords = sizeof(EventDescription) / sizeof(uint64_t);

  std::atomic<uint64_t> state_ = kClosed;
  std::atomic<uint64_t> description_[kWords] = {};  // Changes only while the event is closed.
  planetrace_handle scope_ = 0;
  std::atomic<planetrace_handle> range_ = 0;
};

// The stat `cut`, for an event that was under way before the run began.
inline planetrace_arg CutAtStart() { return TextArg("cut", "start"); }

}  // namespace planetrace::agent

#pragma GCC visibility pop
