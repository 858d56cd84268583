// A tracer is a source of events that runs only while a capture asks for it, such as CUPTI.
//
// To add one:
//
//   1. Give it a Source in abi/records.h, a Track there if it writes scopes, and a field of
//      kPrepare in abi/messages.h.
//   2. Make a folder beside this one that defines a Tracer. It writes its events through events.h,
//      and what it has to tell the user through notes.h.
//   3. Add it to the list in tracers.cc.
//   4. Have the daemon send the field for the captures that want it.
//
// However many captures want a tracer, it runs once. A run lasts from the first capture that wants
// it until the last has gone, on a thread of its own that the control thread never waits for. So a
// driver or an interpreter that hangs costs a capture that tracer alone.
//
//            prepare                  start
//   (off) ------------> (prepared) ------------> (recording)
//     ^                     |      <------------      |
//     |                     |         pause           |
//     +-------- stop -------+-------------------------+
//
// A run may follow another within one buffer, and must then begin as if the buffer were new.
#pragma once

#include <cstdint>
#include <span>

#include "tracer/abi/messages.h"
#include "tracer/agent/accounts.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// What `planetrace doctor` shows. Each text reads "subject: what is so, and what to do".
class Findings {
 public:
  explicit Findings(abi::Message& message) : message_(message) {}
  // `level` is abi::field::kInfo, kWarning or kProblem.
  __attribute__((format(printf, 3, 4))) void Add(std::string_view level, const char* format, ...);

 private:
  abi::Message& message_;
};

// Any function but `wanted` may be null. One that has `start` must have `pause`.
struct Tracer {
  const char* name;  // For the user: "CUPTI".
  Source source;
  // Its thread then gets a table of its own (descriptor_table.h), so it may open files, but must
  // not call into the job.
  bool has_own_descriptors;
  // None of its steps waits for anything or calls into the job. It then needs no thread, which
  // would cost every process its start and its wake-ups: the control thread takes its steps and
  // its ticks. Such a tracer has no `must_stop_before_exit`.
  bool never_blocks;

  // These two read a capture's kPrepare, on the control thread, and change nothing.
  bool (*wanted)(const abi::Message& request);
  // Bits of the tracer's own choosing, for the extras that this capture asks of it.
  uint32_t (*options)(const abi::Message& request);

  // The steps of a run, which come one at a time on the tracer's thread, unless it `never_blocks`.

  // Gives the union of its captures' options: before `prepare`, and again whenever that changes.
  void (*configure)(uint32_t options);
  // Does whatever is slow, before the window opens. The capture waits `timeout_ms` for it at most.
  void (*prepare)(int64_t timeout_ms);
  // The first of its captures has started. A tracer that has nothing to switch on can leave this
  // out, and test Recording(source) before each event.
  void (*start)();
  // The last capture that had started has stopped, but another is prepared and will start.
  void (*pause)();
  // Some captures are stopping while the run goes on. They wait for this to write any events that
  // the tracer still holds. If it cannot, it tells them alone: ReportLoss(stopping, ...).
  // Whether any started capture goes on can change during a flush, so it asks Recording(source)
  // for that, and StopIsOrdered(source) for whether any goes on at all.
  void (*flush)(const Audience& stopping);
  // From `prepare` to `stop`: about every 100 ms, or when `ns_until_tick` says.
  void (*tick)();
  int64_t (*ns_until_tick)();
  // Always the last step, whether or not the tracer is recording.
  void (*stop)();

  // Whether the process's exit waits briefly for `stop`, because events would be lost otherwise.
  bool (*must_stop_before_exit)();
  // At any time: on the keeper, or with `has_own_descriptors` on the control thread. It must not
  // block or change the job.
  void (*inspect)(Findings& findings);
  // In the child, which has no capture and no thread but the calling one.
  void (*after_fork)();
  // When the library is loaded: whether this program should be capturable from its start.
  bool (*starts_the_agent)();
};

// For a tracer that is in a slow step: whether `stop` comes next. The captures that are stopping
// then wait for that too.
bool StopIsOrdered(Source source);

// For the control thread: starts a thread that may call into the job. False on failure.
bool StartThreadForJob(void (*run)(void*), void* argument);

class TracerRun;
// One for each tracer, for the control thread.
std::span<TracerRun> AllTracerRuns();

void FlushTracersAtExit();
void InspectTracers(Findings& findings);
void ResetTracersAfterFork();
bool AnyTracerStartsTheAgent();

}  // namespace planetrace::agent

#pragma GCC visibility pop
