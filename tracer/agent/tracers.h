// Sources of events that a capture must turn on. A new one is a folder, and a line in tracers.cc.
//
// During a capture each tracer has a thread of its own, and the control thread waits for it only
// so long. A driver or an interpreter that hangs therefore costs the capture that tracer alone.
#pragma once

#include <cstdint>

#include "tracer/abi/messages.h"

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

// Any function but `wanted` may be null. Tracers report through ReportLoss and Remark.
struct Tracer {
  const char* name;  // For the user: "CUPTI".
  // On the control thread. `options` is the kPrepare message: keep what is needed of it.
  bool (*wanted)(const abi::Message& options);

  // On the tracer's thread, in this order. `stop` follows `prepare` even if `start` never came.
  void (*prepare)();
  void (*start)();
  void (*tick)();  // About every 100 ms.
  void (*stop)();
  // Whether the process's exit waits briefly for `stop`, because events would be lost otherwise.
  bool (*must_stop_before_exit)();

  // On the keeper, at any time. It must not block or change the job.
  void (*inspect)(Findings& findings);
  // In the child, which has no capture and no thread but the calling one.
  void (*after_fork)();
  // When the library is loaded: whether this program should be capturable from its start.
  bool (*starts_the_agent)();
};

void PrepareTracers(const abi::Message& options, int64_t deadline_ms);
void StartTracers();
void StopTracers();
void FlushTracersAtExit();
void InspectTracers(Findings& findings);
void ResetTracersAfterFork();
bool AnyTracerStartsTheAgent();

}  // namespace planetrace::agent
