// What the stack sampler writes. Each record begins with a RecordHead whose `value` is the record's
// size, and is padded to 8 bytes. Nothing here may change.
//
// The sampler looks at every thread once a tick, and writes only what has changed:
//
//   kSamplerStart
//   kPythonFunction...  kThreadSample (thread 7)  kThreadSample (thread 9)  kSampleTick
//                       kThreadSample (thread 7)                            kSampleTick
//
// At the second tick, thread 9 is as it was at the first. So a thread that idles costs nothing.
// One thread writes all of them, and they are not among the process's events.
#pragma once

#include <cstdint>
#include <string_view>

#include "tracer/abi/records.h"

namespace planetrace::abi {

namespace field {
// kHello: 1 if the agent has a sampler.
inline constexpr std::string_view kHasSampler = "has_sampler";
}  // namespace field

// kSamplerStart: the threads and functions of earlier records no longer count.
struct SamplerStart {
  RecordHead head;
};

// kSampleTick: each thread was as its latest kThreadSample says, `late_us` before `head.ticks`.
struct SampleTick {
  RecordHead head;
  uint32_t period_us;  // The mean time between ticks.
  // Ticks since the last one that could not be written in full. What they did write still counts.
  uint32_t missed;
  // Since the tick was due. How late a sampler gets a core depends on what the job is doing, so a
  // sample that also stood for its own lateness would favour whatever delays the sampler.
  uint32_t late_us;
  uint32_t unused;
};
static_assert(sizeof(SampleTick) == 32);

// kPythonFunction, followed by the file's name, the function's, and the code object's line table as
// CPython keeps it. It replaces any earlier function with that id.
struct PythonFunction {
  RecordHead head;
  uint32_t id;  // Below kMaxPythonFunctions.
  int32_t first_line;
  uint16_t file_bytes;
  uint16_t name_bytes;
  uint16_t python_minor;  // The table's format depends on it.
  uint16_t unused;
  uint32_t line_table_bytes;  // A table that is too long for a record is cut at its end.
  uint32_t unused_too;
};
static_assert(sizeof(PythonFunction) == 40);
inline constexpr uint32_t kMaxPythonFunctions = 1 << 16;

struct PythonFrame {
  uint16_t function;
  // 1 if native code called this frame, which therefore began a call of the interpreter's loop.
  uint16_t is_entry;
  int32_t offset;  // Of the running instruction, in bytes. Negative before the first.
};
static_assert(sizeof(PythonFrame) == 8);
inline constexpr uint32_t kMaxPythonFrames = 2048;

enum class Activity : uint8_t {
  kRunning = 1,
  kWaitingForCore = 2,
  kWaitingForGil = 3,
  kBlocked = 4,
  kEnded = 5,  // The thread is gone.
  kTorn = 6,   // Its stack changed during every try to read it. This tick has no sample of it.
};

// kThreadSample, followed by its Python frames, the innermost first, and then `native_bytes` that
// native_stack.h describes.
struct ThreadSample {
  static constexpr uint8_t kLacksOuterFrames = 1;  // It has more than kMaxPythonFrames.

  RecordHead head;
  uint32_t thread_id;  // As the process itself sees it.
  Activity activity;
  uint8_t flags;
  uint16_t python_frames;
  int32_t system_call;  // For kBlocked, its number on this architecture. -1 for none or unknown.
  uint32_t gil_holder;  // For kWaitingForGil, a thread's id. 0 if unknown.
  uint32_t native_bytes;
  uint32_t unused;
};
static_assert(sizeof(ThreadSample) == 40);

// kSampledThreadName, followed by the name.
struct SampledThreadName {
  RecordHead head;
  uint32_t thread_id;
  uint16_t name_bytes;
  uint16_t is_deliberate;  // The job gave the name on purpose, so it outranks the kernel's.
};
static_assert(sizeof(SampledThreadName) == 24);

}  // namespace planetrace::abi
