// Reads only the oldest version of each record. Later versions add fields at the end.
#include "tracer/cuda/activity_decoder.h"

#include <algorithm>

#include "tracer/abi/gpu_records.h"
#include "tracer/agent/events.h"
#include "tracer/cuda/cupti_library.h"
#include "tracer/cuda/cupti_scale.h"
#include "tracer/cuda/subscription.h"

namespace planetrace::agent {
namespace {

using abi::GpuActivity;
using abi::GpuKind;
using abi::RecordType;

constexpr uint32_t kCachedCallIds = 1024;
uint64_t call_name_ids[2][kCachedCallIds];  // An epoch above a name's id.
std::atomic<bool> expects_untimed_work;
std::atomic<bool> saw_finished_kernel;
std::atomic<bool> saw_graph_node;
std::atomic<uint64_t> first_cupti_ns;  // From just before the activities were enabled.
std::atomic<uint64_t> latest_cupti_ns;
CuptiScale cupti_scale;

// Reads first, so that threads which decode at once do not fight over the cache line.
void Raise(std::atomic<bool>& flag) {
  if (!flag.load(std::memory_order_relaxed)) flag = true;
}

// For records whose time is unknown. Any capture that has opened its window may have lost them.
void CountGpuDrops(const Writer& writer, uint64_t count) {
  writer.accounts().CountLateDrops(Source::kCupti, count, 0, Ticks());
}

// `end_ns` is 0 for work that is still running. The margin covers the scale's error, so that no
// capture loses an event unawares.
void CountTimedDrop(const Writer& writer, uint64_t start_ns, uint64_t end_ns) {
  constexpr uint64_t kMarginNs = 1'000'000;
  const uint64_t now_ticks = Ticks();
  const std::optional<uint64_t> from_ticks = cupti_scale.TicksOf(start_ns - kMarginNs);
  const std::optional<uint64_t> to_ticks = cupti_scale.TicksOf(end_ns + kMarginNs);
  // A start that has yet to come means that CUPTI's clock has jumped since the last pair.
  if (!from_ticks || *from_ticks > now_ticks) return CountGpuDrops(writer, 1);
  writer.accounts().CountLateDrops(Source::kCupti, 1, *from_ticks,
                                   end_ns != 0 ? to_ticks.value_or(now_ticks) : now_ticks);
}

void CountInTally(const Writer& writer, abi::Tally tally, uint64_t count) {
  writer.accounts().CountLate(tally, Source::kCupti, count, Ticks());
}

const char* CopyName(uint8_t kind) {
  constexpr const char* kNames[] = {"MemcpyOther", "MemcpyHToD", "MemcpyDToH", "MemcpyHToD",
                                    "MemcpyDToH",  "MemcpyDToD", "MemcpyDToD", "MemcpyDToD",
                                    "MemcpyDToD",  "MemcpyHToH", "MemcpyP2P"};
  return kNames[kind < std::size(kNames) ? kind : 0];
}

const char* WaitName(uint32_t type) {
  constexpr const char* kNames[] = {"Wait", "Event Sync", "Stream Wait Event", "Stream Sync",
                                    "Context Sync"};
  return kNames[type < std::size(kNames) ? type : 0];
}

const char* OverheadName(uint32_t kind) {
  constexpr const char* kNames[] = {
      "CUPTI overhead", "CUPTI buffer flush",    "CUPTI instrumentation", "CUPTI resource",
      "Module loading", "Lazy function loading", "Command buffer full",   "CUPTI buffer request"};
  if (kind == CUPTI_ACTIVITY_OVERHEAD_DRIVER_COMPILER) return "Driver compiler";
  return kNames[kind >> 16 < std::size(kNames) ? kind >> 16 : 0];
}

// The fields that kernels, copies and memsets share.
template <typename Record>
GpuActivity StreamWork(GpuKind kind, const Record& record) {
  return {.head = {.ticks = record.start},
          .end_ns = record.end,
          .correlation = record.correlationId,
          .device = record.deviceId,
          .context = record.contextId,
          .stream = record.streamId,
          .kind = kind,
          .graph_node = record.graphNodeId,
          .graph = record.graphId};
}

class Decoder {
 public:
  explicit Decoder(const Writer& writer) : writer_(writer) {}

  void Decode(const CUpti_Activity& record) {
    switch (record.kind) {
      case CUPTI_ACTIVITY_KIND_KERNEL:
      case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
        return Kernel(As<CUpti_ActivityKernel9>(record));
      case CUPTI_ACTIVITY_KIND_RUNTIME:
      case CUPTI_ACTIVITY_KIND_DRIVER:
        return Call(As<CUpti_ActivityAPI>(record));
      case CUPTI_ACTIVITY_KIND_MEMCPY: {
        const auto& copy = As<CUpti_ActivityMemcpy5>(record);
        return Copy(copy, copy.deviceId);
      }
      case CUPTI_ACTIVITY_KIND_MEMCPY2: {
        const auto& copy = As<CUpti_ActivityMemcpyPtoP4>(record);
        return Copy(copy, copy.dstDeviceId);
      }
      case CUPTI_ACTIVITY_KIND_MEMSET:
        return Memset(As<CUpti_ActivityMemset4>(record));
      case CUPTI_ACTIVITY_KIND_MEMORY2:
        return Memory(As<CUpti_ActivityMemory3>(record));
      case CUPTI_ACTIVITY_KIND_SYNCHRONIZATION:
        return Wait(As<CUpti_ActivitySynchronization>(record));
      case CUPTI_ACTIVITY_KIND_OVERHEAD:
        return Overhead(As<CUpti_ActivityOverhead2>(record));
      case CUPTI_ACTIVITY_KIND_DEVICE:
        return Device(As<CUpti_ActivityDevice4>(record));
      case CUPTI_ACTIVITY_KIND_CONTEXT: {
        const auto& context = As<CUpti_ActivityContext>(record);
        Write(abi::GpuContext{.id = context.contextId, .device = context.deviceId},
              RecordType::kGpuContext, "");
        return;
      }
      case CUPTI_ACTIVITY_KIND_CUDA_EVENT:  // They come unasked with waits, and add nothing.
        return;
      default:
        return CountInTally(writer_, abi::Tally::kUnknownGpuRecords, 1);
    }
  }

 private:
  template <typename Record>
  static const Record& As(const CUpti_Activity& record) {
    return reinterpret_cast<const Record&>(record);
  }

  // `text` is its name, or empty if it has a name id already. False if there was no room.
  template <typename Record>
  bool Write(Record record, RecordType type, const char* text) {
    const std::string_view name(text, std::min<size_t>(strlen(text), abi::kMaxNameBytes));
    if (!name.empty()) record.name_id = writer_.InternName(name);
    record.name_size = record.name_id != 0 ? 0 : static_cast<uint32_t>(name.size());
    record.head.type = type;
    record.head.value = static_cast<uint32_t>(sizeof record + abi::Padded(record.name_size));
    char* to = writer_.Reserve(record.head.value);
    if (to == nullptr) return false;
    memcpy(to, &record, sizeof record);
    std::copy_n(name.data(), record.name_size, to + sizeof record);
    writer_.Commit(record.head.value);
    return true;
  }

  // A record with a start but no end was still running at a forced flush, and is delivered.
  template <typename Record>
  void WriteEvent(const Record& record, RecordType type, const char* name) {
    if (record.head.ticks == 0) {
      return CountInTally(writer_, abi::Tally::kGpuRecordsWithoutTimes, 1);
    }
    if (!Write(record, type, name)) CountTimedDrop(writer_, record.head.ticks, record.end_ns);
  }

  void WriteWork(GpuActivity work, const char* name) {
    // A copy that is forced out before it has begun has no end, and a start in the distant past.
    if (work.end_ns == 0 && work.head.ticks < first_cupti_ns) work.head.ticks = 0;
    if (work.head.ticks == 0 && !expects_untimed_work) {
      CountGpuDrops(writer_, 1);
      CountInTally(writer_, abi::Tally::kUntimedGpuWork, 1);
    }
    if (work.graph != 0) Raise(saw_graph_node);
    if (work.head.ticks == 0 && expects_untimed_work) WriteQueued(work);
    WriteEvent(work, RecordType::kGpuActivity, name);
  }

  // This is no event. It tells the daemon that the stream was held up at the stop, perhaps by work
  // from before the capture.
  void WriteQueued(GpuActivity work) {
    work.kind = GpuKind::kQueued;
    work.head.ticks = work.end_ns = latest_cupti_ns;
    Write(work, RecordType::kGpuActivity, "Queued");
  }

  void Kernel(const CUpti_ActivityKernel9& kernel) {
    GpuActivity work = StreamWork(GpuKind::kKernel, kernel);
    work.registers = kernel.registersPerThread;
    work.static_shared = kernel.staticSharedMemory;
    work.dynamic_shared = kernel.dynamicSharedMemory;
    std::ranges::copy(std::initializer_list<int32_t>{kernel.gridX, kernel.gridY, kernel.gridZ},
                      work.grid);
    std::ranges::copy(std::initializer_list<int32_t>{kernel.blockX, kernel.blockY, kernel.blockZ},
                      work.block);
    if (kernel.end != 0) Raise(saw_finished_kernel);
    WriteWork(work, kernel.name != nullptr ? kernel.name : "kernel");
  }

  template <typename Record>
  void Copy(const Record& copy, uint32_t target_device) {
    GpuActivity work = StreamWork(GpuKind::kCopy, copy);
    work.source_memory = copy.srcKind;
    work.target_memory = copy.dstKind;
    work.is_async = copy.flags & CUPTI_ACTIVITY_FLAG_MEMCPY_ASYNC;
    work.other = target_device;
    work.bytes = copy.bytes;
    WriteWork(work, CopyName(copy.copyKind));
  }

  void Memset(const CUpti_ActivityMemset4& fill) {
    GpuActivity work = StreamWork(GpuKind::kMemset, fill);
    work.target_memory = static_cast<uint8_t>(fill.memoryKind);
    work.is_async = fill.flags & CUPTI_ACTIVITY_FLAG_MEMSET_ASYNC;
    work.bytes = fill.bytes;
    WriteWork(work, "Memset");
  }

  void Memory(const CUpti_ActivityMemory3& memory) {
    const bool is_free = memory.memoryOperationType == CUPTI_ACTIVITY_MEMORY_OPERATION_TYPE_RELEASE;
    WriteEvent(GpuActivity{.head = {.ticks = memory.timestamp},
                           .end_ns = memory.timestamp,
                           .correlation = memory.correlationId,
                           .device = memory.deviceId,
                           .context = memory.contextId,
                           .stream = memory.streamId,
                           .kind = is_free ? GpuKind::kFree : GpuKind::kAllocation,
                           .target_memory = static_cast<uint8_t>(memory.memoryKind),
                           .bytes = memory.bytes,
                           .address = memory.address},
               RecordType::kGpuActivity, is_free ? "MemoryFree" : "MemoryAlloc");
  }

  void Wait(const CUpti_ActivitySynchronization& wait) {
    WriteEvent(GpuActivity{.head = {.ticks = wait.start},
                           .end_ns = wait.end,
                           .correlation = wait.correlationId,
                           .device = abi::kNoId,
                           .context = wait.contextId,
                           .stream = wait.streamId,
                           .kind = GpuKind::kWait,
                           .other = wait.cudaEventId},
               RecordType::kGpuActivity, WaitName(wait.type));
  }

  // Who frees `overheadData` and a device's name differs by release. Both are small, and are left.
  void Overhead(const CUpti_ActivityOverhead2& overhead) {
    const bool has_thread = overhead.objectKind == CUPTI_ACTIVITY_OBJECT_THREAD;
    WriteEvent(GpuActivity{.head = {.ticks = overhead.start},
                           .end_ns = overhead.end,
                           .kind = GpuKind::kOverhead,
                           .other = has_thread ? overhead.objectId.pt.threadId : 0},
               RecordType::kGpuActivity, OverheadName(overhead.overheadKind));
  }

  void Device(const CUpti_ActivityDevice4& device) {
    abi::GpuDevice record{.memory_bytes = device.globalMemorySize,
                          .memory_kilobytes_per_second = device.globalMemoryBandwidth,
                          .id = device.id,
                          .clock_khz = device.coreClockRate,
                          .multiprocessors = device.numMultiprocessors,
                          .compute_major = device.computeCapabilityMajor,
                          .compute_minor = device.computeCapabilityMinor,
                          .max_warps = device.maxWarpsPerMultiprocessor,
                          .max_blocks = device.maxBlocksPerMultiprocessor,
                          .max_shared_bytes = device.maxSharedMemoryPerMultiprocessor,
                          .max_registers = device.maxRegistersPerMultiprocessor,
                          .is_visible = device.isCudaVisible};
    if (device.isMigEnabled != 0) record.head.depth = abi::kDeviceIsMigInstance;
    memcpy(record.uuid, device.isMigEnabled != 0 ? &device.migUuid : &device.uuid,
           sizeof record.uuid);
    Write(record, RecordType::kGpuDevice, device.name != nullptr ? device.name : "");
  }

  void Call(const CUpti_ActivityAPI& call) {
    const bool is_driver = call.kind == CUPTI_ACTIVITY_KIND_DRIVER;
    uint64_t uncached = 0;
    const std::atomic_ref cache(call.cbid < kCachedCallIds ? call_name_ids[is_driver][call.cbid]
                                                           : uncached);
    const char* name = nullptr;
    const uint64_t cached = cache.load();
    if (!IsCachedIn(writer_.epoch(), cached)) {
      const auto domain = is_driver ? CUPTI_CB_DOMAIN_DRIVER_API : CUPTI_CB_DOMAIN_RUNTIME_API;
      if (cupti.cuptiGetCallbackName(domain, call.cbid, &name) != CUPTI_SUCCESS || !name) {
        name = "CUDA call";
      } else if (const uint32_t id = writer_.InternName(name); id != 0) {
        cache = uint64_t{writer_.epoch()} << 32 | id;
      }
    }
    WriteEvent(abi::ApiCall{.head = {.ticks = call.start},
                            .name_id = name == nullptr ? static_cast<uint32_t>(cached) : 0,
                            .end_ns = call.end,
                            .correlation = call.correlationId,
                            .thread_id = call.threadId},
               RecordType::kApiCall, name == nullptr ? "" : name);
  }

  const Writer& writer_;
};

}  // namespace

void DecodeActivityBuffer(uint8_t* buffer, size_t size) {
  CUptiResult result = CUPTI_ERROR_MAX_LIMIT_REACHED;
  if (const Writer writer; writer && size > 0) {
    Decoder decoder(writer);
    CUpti_Activity* record = nullptr;
    while ((result = NextActivityRecord(buffer, size, &record)) == CUPTI_SUCCESS) {
      decoder.Decode(*record);
    }
    if (result == CUPTI_ERROR_INVALID_KIND) CountInTally(writer, abi::Tally::kUnknownGpuRecords, 1);
  }
  if (result == CUPTI_ERROR_MAX_LIMIT_REACHED) return;
  CheckCupti(result, "cuptiActivityGetNextRecord", "part of a buffer of GPU events is missing");
}

void ExpectUntimedWork(bool expects) { expects_untimed_work = expects; }

void BeginDecoding() {
  expects_untimed_work = saw_finished_kernel = saw_graph_node = false;
  first_cupti_ns = 0;
  cupti_scale.Clear();
}

void ForgetFinishedKernels() { saw_finished_kernel = false; }

bool SawFinishedKernel() { return saw_finished_kernel; }

bool SawGraphNode() { return saw_graph_node; }

void WriteClockPair(uint16_t flags) {
  // The thread may be preempted between the reads, so the quickest of a few tries counts.
  constexpr int kTries = 3;
  uint64_t shortest = ~uint64_t{0};
  abi::RecordHead head{.type = RecordType::kClockPair, .depth = flags};
  abi::WideBody body{};
  for (int i = 0; i < kTries; ++i) {
    uint64_t time_ns = 0;
    const uint64_t before = Ticks();
    const CUptiResult result = ReadCuptiClock(time_ns);
    const uint64_t took = Ticks() - before;
    if (!CheckCupti(result, "cuptiGetTimestamp", "GPU times may be off")) return;
    if (took >= shortest) continue;
    shortest = took;
    head.ticks = before + took / 2;
    body.id = time_ns;
  }
  if (first_cupti_ns == 0) first_cupti_ns = body.id;
  latest_cupti_ns = body.id;
  cupti_scale.AddPair(head.ticks, body.id);
  const Writer writer;
  head.value = sizeof head + sizeof body;
  char* to = writer ? writer.Reserve(head.value) : nullptr;
  if (to == nullptr) return;
  memcpy(to, &head, sizeof head);
  memcpy(to + sizeof head, &body, sizeof body);
  writer.Commit(head.value);
}

void CollectCuptiDrops() {
  size_t dropped = 0;
  if (!CheckCupti(TakeDroppedRecordCount(dropped), "cuptiActivityGetNumDroppedRecords",
                  "GPU events may be missing uncounted")) {
    return;
  }
  if (const Writer writer; writer && dropped > 0) {
    CountGpuDrops(writer, dropped);
    CountInTally(writer, abi::Tally::kCuptiDrops, dropped);
  }
}

}  // namespace planetrace::agent
