#include "tracer/stacks/frame_check.h"

#include <cerrno>

#include "tracer/stacks/perf_event.h"
#include "tracer/stacks/perf_refusal.h"
#include "tracer/stacks/python_stacks.h"

namespace planetrace::stacks {

PythonSupport CheckPythonFrames(ProcessMemory memory, const SymbolSource& symbols,
                                RemarkSink& sink) {
  PythonStacks python(memory, sink);
  const PythonSupport support = python.Attach(symbols);
  python.BeginTick();
  return support;
}

void CheckNativeFrames(ProcessMemory memory, int32_t thread_id, RemarkSink& sink) {
  if (const char* reason = WhyPerfMustNotBeTried(memory)) return sink.Remark(reason);
  PerfEvent event;  // It is never armed, so the thread is not interrupted.
  const int error = event.Open(thread_id, /*in_kernel=*/false);
  if (error == ESRCH || (error == 0 && event.MapRing() == 0)) return;
  sink.Remark(ExplainPerfFailure(error));
}

}  // namespace planetrace::stacks
