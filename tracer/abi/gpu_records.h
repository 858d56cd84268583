// CUPTI's records in a form that no CUPTI release changes, and what NCCL's plugin adds to the
// records of records.h. Nothing here may change.
//
// In the structs, `head.ticks` is the start. It and `end_ns` are on CUPTI's clock; see
// RecordType::kClockPair. A name follows its record when the name table had no room for it.
#pragma once

#include "tracer/abi/records.h"

namespace planetrace::abi {

struct ApiCall {
  RecordHead head;
  uint32_t name_id;
  uint32_t name_size;
  uint64_t end_ns;
  uint32_t correlation;
  uint32_t thread_id;
};
static_assert(sizeof(ApiCall) == 40);

enum class GpuKind : uint8_t {
  kKernel = 1,
  kCopy = 2,
  kMemset = 3,
  kAllocation = 4,
  kFree = 5,
  kWait = 6,
  kOverhead = 7,
  kQueued = 8,  // Work that had not begun when the capture stopped, which is its time.
};
inline constexpr uint32_t kNoId = 0xffffffff;

// These records have no depth, so `head.depth` holds flags.
inline constexpr uint16_t kDeviceIsMigInstance = 1;  // Of a GpuDevice.
inline constexpr uint16_t kTracedFromCudaStart = 1;  // Of a clock pair: no work came before it.

// The last argument of a collective that has a lead: the ticks that the lead points back to. The
// lead itself is too short by however long the record took to write.
inline constexpr char kLaunchTicksKey[] = "_lt";

// The first argument of a collective whose end will be reported. The collective is then open until
// a kRangeEnd with this id, which another thread writes. Any other collective has no duration.
inline constexpr char kRangeIdKey[] = "_range";
// Every such id has this bit. The ids of other ranges have only 63 bits.
inline constexpr uint64_t kCollectiveRangeBit = uint64_t{1} << 63;

// An argument of a collective on Track::kDistributed: how many nanoseconds before its record it was
// issued. The record's `id` is the thread that issued it, which need not be the one that writes.
inline constexpr char kAgeKey[] = "_age";

// In `head.depth` of a collective's kRangeEnd.
enum class CollectiveEnd : uint16_t {
  kFinished = 0,
  kUntimed = 1,  // It is over, but nothing says since when.
  kAborted = 2,  // It failed, or its communicator went away first.
};

struct GpuActivity {
  RecordHead head;
  uint32_t name_id;
  uint32_t name_size;
  uint64_t end_ns;
  uint32_t correlation;
  uint32_t device;  // kNoId where only the context is known.
  uint32_t context;
  uint32_t stream;
  GpuKind kind;
  uint8_t source_memory;  // CUpti_ActivityMemoryKind.
  uint8_t target_memory;
  uint8_t is_async;
  uint32_t other;  // A copy's target device, a wait's event, or the thread that had an overhead.
  uint64_t bytes;
  uint64_t address;
  uint64_t graph_node;
  uint32_t graph;
  uint32_t registers;
  uint32_t static_shared;
  uint32_t dynamic_shared;
  uint32_t grid[3];
  uint32_t block[3];
};
static_assert(sizeof(GpuActivity) == 120 && offsetof(GpuActivity, kind) == 48 &&
              offsetof(GpuActivity, graph) == 80);

struct GpuDevice {
  RecordHead head;
  uint32_t name_id;
  uint32_t name_size;
  uint8_t uuid[16];  // A MIG instance's own.
  uint64_t memory_bytes;
  uint64_t memory_kilobytes_per_second;
  uint32_t id;
  uint32_t clock_khz;
  uint32_t multiprocessors;
  uint32_t compute_major;
  uint32_t compute_minor;
  // Of one multiprocessor.
  uint32_t max_warps;
  uint32_t max_blocks;
  uint32_t max_shared_bytes;
  uint32_t max_registers;
  uint32_t is_visible;
};
static_assert(sizeof(GpuDevice) == 96 && offsetof(GpuDevice, id) == 56);

struct GpuContext {
  RecordHead head;
  uint32_t name_id;
  uint32_t name_size;
  uint32_t id;
  uint32_t device;
};
static_assert(sizeof(GpuContext) == 32);

}  // namespace planetrace::abi
