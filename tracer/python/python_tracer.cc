#include "tracer/python/python_tracer.h"

#include "tracer/agent/system.h"
#include "tracer/python/attachment.h"
#include "tracer/python/calls.h"
#include "tracer/python/posix_module.h"

namespace planetrace::agent {
namespace {

// Many times the 5 ms after which Python code must hand the GIL over.
constexpr int64_t kGilPatienceMs = 500;

bool traces_python;
bool started_without_gil;
uint64_t stacks_written_ticks;
int64_t finalizing_since_ms;  // 0 if it is not, and kNeverMs once the user has been told.

// The hooks go in now, so that no wait for the GIL comes between the window and its first call.
void PreparePython(int64_t /*timeout_ms*/) {
  const PythonSupport support = FindPython();
  traces_python = support == PythonSupport::kSupported;
  started_without_gil = false;
  stacks_written_ticks = 0;
  finalizing_since_ms = 0;
  if (traces_python) {
    SetHooksWanted(true, NowMs() + kGilPatienceMs);
  } else if (support == PythonSupport::kAbsent) {
    LastingRemark(Source::kPython, "no Python calls, since the process does not run Python");
  } else {
    ReportLastingLoss(Source::kPython,
                      "no Python calls, because Python %s%s is not supported: use %s",
                      python.version, python.build, kSupportedPythons);
  }
}

void WriteStacks() {
  const auto write = [] { stacks_written_ticks = RecordAllStacks(); };
  // The kernel does the reading, so it is safe even while the interpreter takes itself apart.
  InterpreterIsFinalizing() ? write() : WhileInterpreterLives(write);
}

void StartPython() {
  if (!traces_python) return;
  StartRecordingCalls();
  started_without_gil = !HooksAreIn() && IsWaitingForGil();
  WriteStacks();
}

// If the GIL has been held in native code since an earlier request, it is not worth another wait.
int64_t GilDeadlineMs() { return IsWaitingForGil() ? 0 : NowMs() + kGilPatienceMs; }

void PausePython() {
  if (!traces_python) return;
  StopRecordingCalls();
  // Once the GIL has changed hands, no thread is still in a hook that saw calls being recorded. The
  // next start can then use every thread's record again.
  VisitInterpreter(GilDeadlineMs());
}

void RemarkOnHeldGil(const Audience& audience) {
  if (!started_without_gil) return;
  Remark(audience, "a thread held the GIL in native code %s, so no Python code could run",
         HooksAreIn() ? "when the capture began" : "for the whole capture");
}

// Every job finalizes, so only one that takes its time is worth a remark.
void RemarkOnSlowFinalization() {
  constexpr int64_t kSlowMs = 500;
  if (!InterpreterIsFinalizing()) {
    finalizing_since_ms = 0;
  } else if (finalizing_since_ms == 0) {
    finalizing_since_ms = NowMs();
  } else if (NowMs() - finalizing_since_ms >= kSlowMs) {
    finalizing_since_ms = kNeverMs;
    LastingRemark(Source::kPython,
                  "Python is shutting down, and the calls that its finalizers make cannot be "
                  "traced: samples and `planetrace stacks` show where it is");
  }
}

void TickPython() {
  if (!traces_python) return;
  MaintainHooks();
  RemarkOnSlowFinalization();
  // One capture may have started so soon after the last one stopped that there was no pause.
  if (stacks_written_ticks == kStacksUnfinished && current_stack_check != 0) WriteStacks();
  if (!HooksAreIn()) return;
  RemarkOnHeldGil(Source::kPython);
  started_without_gil = false;
}

void ReportWhatIsMissing(Audience stopping) {
  if (KnownPythonSupport() == PythonSupport::kAbsent && FindPython() != PythonSupport::kAbsent) {
    ReportLastingLoss(Source::kPython,
                      "no Python calls, because Python was loaded in mid-capture: capture again "
                      "once every capture with --python has ended");
  }
  RemarkOnHeldGil(stopping);
  if (stacks_written_ticks == 0) return;
  stopping.closed_before_ticks = stacks_written_ticks;
  ReportLoss(stopping, "the window closed before every Python stack was read: capture for longer");
}

void FlushPython(const Audience& stopping) {
  ReportWhatIsMissing(stopping);
  if (traces_python) VisitInterpreter(GilDeadlineMs());  // For the threads' names.
}

void StopPython() {
  ReportWhatIsMissing(Source::kPython);
  if (!traces_python) return;
  StopRecordingCalls();
  SetHooksWanted(false, started_without_gil && !HooksAreIn() ? 0 : NowMs() + kGilPatienceMs);
}

void InspectPython(Findings& findings) {
  const PythonSupport support = KnownPythonSupport();
  if (support == PythonSupport::kAbsent) return;
  if (support == PythonSupport::kUnsupported) {
    return findings.Add(abi::field::kWarning, "Python: --python cannot trace %s%s: use %s",
                        python.version, python.build, kSupportedPythons);
  }
  findings.Add(abi::field::kInfo, "Python: %s, which --python can trace", python.version);
  if (IsWaitingForGil()) {
    findings.Add(abi::field::kWarning,
                 "Python: a thread has held the GIL since the last capture: --python shows where");
  }
}

void ResetPythonAfterFork() {
  ResetCallsAfterFork();
  ResetAttachmentAfterFork();
}

// A program that only links Python, like an editor, gets no thread unless it starts an interpreter.
bool PythonStartsTheAgent() {
  const PythonSupport support = FindPython();
  return support == PythonSupport::kUnsupported ||
         (support == PythonSupport::kSupported && !WrapPosixModule());
}

}  // namespace

constinit const Tracer kPythonTracer = {
    .name = "Python",
    .source = Source::kPython,
    .wanted = [](const abi::Message& request) { return request.Number(abi::field::kPython) != 0; },
    .prepare = PreparePython,
    .start = StartPython,
    .pause = PausePython,
    .flush = FlushPython,
    .tick = TickPython,
    .stop = StopPython,
    .inspect = InspectPython,
    .after_fork = ResetPythonAfterFork,
    .starts_the_agent = PythonStartsTheAgent};

}  // namespace planetrace::agent
