// What chunks hold. Records are 8-byte aligned and never span chunks. Nothing here may change.
//
//   short:    RecordHead
//   wide:     RecordHead | WideBody | name | (ArgHead | key | text)...
//
// The name, and each key with its text, is padded to 8 bytes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace planetrace::abi {

enum class RecordType : uint8_t {
  // Short.
  kBegin = 1,  // `value` is the name's id, below the scope's level.
  kEnd = 2,
  kGap = 3,  // Ends were dropped: the track's scopes from `depth` up were over by `ticks`.

  // From here on `value` is the record's size. These are wide.
  kWideBegin = 16,
  kWideEnd = 17,
  kInstant = 18,
  kCounter = 19,     // `id` holds the bits of a double.
  kRangeStart = 20,  // `id` pairs it with its end. `track` tells which tracer began it.
  kRangeEnd = 21,
  kThreadName = 22,  // `id` is the thread's; `depth` is 1 if the job gave the name on purpose.
  kStreamName = 23,  // `id` is the stream's.
  kCollective = 24,  // An instant; `id` is a CollectiveLaunch.
  kClockPair = 25,   // `id` is CUPTI's time at `ticks`.
  // A daemon that gives out no accounts takes 26 to 31 for garbage, and so is never sent them.
  kScopeToRange = 26,  // The track's scope at `depth` goes on as the range `id`.
  // The Source in `id` has stopped, and will not end the scopes and ranges that it left open. Its
  // tracks may go on from any depth when it starts again, and what begins after `ticks` is of that
  // next start, even if it is read first.
  kTracerStopped = 27,

  // See gpu_records.h.
  kApiCall = 32,
  kGpuActivity = 33,
  kGpuDevice = 34,
  kGpuContext = 35,

  // See stack_records.h. A daemon that does not know them never asks for them.
  kSamplerStart = 48,
  kSampleTick = 49,
  kPythonFunction = 50,
  kThreadSample = 51,
  kSampledThreadName = 52,
  kMappings = 53,
  kLastOfSampler = 63,
};
constexpr bool IsShort(RecordType type) { return type < RecordType::kWideBegin; }

// What wrote an event. A capture gets the events of the sources that it asked for, and no others.
enum class Source : uint8_t {
  kScopes = 0,  // The tracing API and NVTX, which every capture has.
  kCupti = 1,
  kNccl = 2,
  kPython = 3,
  kTorch = 4,
  kSamples = 5,
  kTraining = 6,     // Steps, their phases, pauses for garbage collection, and compilations.
  kDistributed = 7,  // The collectives of torch.distributed.
};
inline constexpr uint32_t kSources = 8;

// Scopes nest within a track. One source's scopes need not nest with another's.
enum class Track : uint8_t {
  kScopes = 0,
  kNvtx = 1,
  kTorch = 2,
  kPython = 3,
  kSteps = 4,
  kPhases = 5,
  kPauses = 6,
  kDistributed = 7,
  kFirstNvtxDomain = 16,
};
inline constexpr uint32_t kTracks = 64;
constexpr Source SourceOf(Track track) {
  switch (track) {
    case Track::kPython:
      return Source::kPython;
    case Track::kTorch:
      return Source::kTorch;
    case Track::kSteps:
    case Track::kPhases:
    case Track::kPauses:
      return Source::kTraining;
    case Track::kDistributed:
      return Source::kDistributed;
    default:
      return Source::kScopes;
  }
}
inline constexpr uint32_t kMaxDepth = 0xffff;  // A scope this deep is dropped.

struct RecordHead {
  RecordType type;
  Track track;
  uint16_t depth;  // The scopes open around it, counted from the start of the buffer.
  uint32_t value;
  uint64_t ticks;
};
static_assert(sizeof(RecordHead) == 16 && offsetof(RecordHead, value) == 4);

struct WideBody {
  uint64_t id;
  uint32_t name;        // An id in the name table, or else the size of the name that follows.
  uint16_t name_is_id;  // In the lowest bit, below the event's level.
  uint16_t arg_count;
};
static_assert(sizeof(WideBody) == 16);

// Captures may ask for different levels of detail, so events of the tracing API carry their level
// when kPrepare has kTagLevels. An event that carries none, which reads as 0, is in every capture.
inline constexpr int kShortLevelShift = 17;  // In a kBegin's `value`.
inline constexpr int kWideLevelShift = 1;    // In `name_is_id`.
inline constexpr uint32_t kNameIdMask = (1U << kShortLevelShift) - 1;
inline constexpr int kMaxLevel = 0x7fff;

// The same numbers as PLANETRACE_ARG_*.
enum class ArgType : uint16_t { kInt = 1, kUint, kDouble, kText, kStep, kFlowOut, kFlowIn };

struct ArgHead {
  ArgType type;
  uint16_t key_size;
  uint32_t text_size;
  uint64_t bits;
};
static_assert(sizeof(ArgHead) == 16);

// Which kernel launch a collective belongs to.
struct CollectiveLaunch {
  uint32_t thread_id;
  // 0: the launch came just before the record. Otherwise it is the first that the thread made
  // from this many ticks, times 256, before the record.
  uint32_t lead;
};
inline constexpr int kLeadShift = 8;
static_assert(sizeof(CollectiveLaunch) == 8);

// Longer text is shortened, so that every record fits a large chunk.
inline constexpr uint32_t kMaxNameBytes = 72 << 10;
inline constexpr uint32_t kMaxKeyBytes = 255;
inline constexpr uint32_t kMaxArgs = 64;
inline constexpr uint32_t kMaxRecordBytes = 120 << 10;

constexpr size_t Padded(size_t size) { return (size + 7) & ~size_t{7}; }

}  // namespace planetrace::abi
