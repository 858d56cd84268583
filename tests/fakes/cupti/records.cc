#include "tests/fakes/cupti/records.h"

#include <cstring>

#include "tests/fakes/cuda/cards.h"
#include "tests/fakes/cupti/config.h"

namespace fakes::cupti {
namespace {

template <typename Record>
Record DeviceWork(CUpti_ActivityKind kind, const Execution& run, uint32_t correlation) {
  Record record = {};
  record.kind = kind;
  record.start = run.start_ns == 0 ? 0 : Reported(run.start_ns);
  record.end = run.end_ns == 0 ? 0 : Reported(run.end_ns);
  record.deviceId = run.stream->context->device;
  record.contextId = run.stream->context->id;
  record.streamId = run.stream->id;
  record.correlationId = correlation;
  record.graphId = run.graph_id;
  record.graphNodeId = run.graph_node_id;
  return record;
}

}  // namespace

size_t RecordSize(uint32_t kind) {
  const int release = GetConfig().release;
  switch (kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
      return release >= 1301 ? 224 : release >= 1300 ? 216 : 208;
    case CUPTI_ACTIVITY_KIND_MEMCPY:
      return release >= 1208 ? 96 : 88;
    case CUPTI_ACTIVITY_KIND_MEMCPY2:
      return 96;
    case CUPTI_ACTIVITY_KIND_MEMSET:
      return 88;
    case CUPTI_ACTIVITY_KIND_RUNTIME:
    case CUPTI_ACTIVITY_KIND_DRIVER:
      return 40;
    case CUPTI_ACTIVITY_KIND_OVERHEAD:
      return release >= 1204 ? 56 : 40;
    case CUPTI_ACTIVITY_KIND_SYNCHRONIZATION:
      return release >= 1208 ? 56 : 40;
    case CUPTI_ACTIVITY_KIND_MEMORY2:
      return release >= 1206 ? 128 : 120;
    case CUPTI_ACTIVITY_KIND_DEVICE:
      return release >= 1302 ? 192 : release >= 1202 ? 184 : 176;
    case CUPTI_ACTIVITY_KIND_CONTEXT:
      return release >= 1301 ? 40 : release >= 1206 ? 32 : release >= 1204 ? 24 : 16;
    case CUPTI_ACTIVITY_KIND_STREAM:
      return 24;
    case CUPTI_ACTIVITY_KIND_CUDA_EVENT:
      return sizeof(CUpti_ActivityCudaEvent2);
    case kUnknownKind:
      return 72;
    default:
      return 0;
  }
}

CUpti_ActivityKernel10 KernelRecord(const Work& work, const Execution& run, uint32_t correlation) {
  auto record =
      DeviceWork<CUpti_ActivityKernel10>(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, run, correlation);
  record.name = work.name;
  record.registersPerThread = work.registers;
  record.gridX = work.grid[0];
  record.gridY = work.grid[1];
  record.gridZ = work.grid[2];
  record.blockX = work.block[0];
  record.blockY = work.block[1];
  record.blockZ = work.block[2];
  record.staticSharedMemory = work.static_shared;
  record.dynamicSharedMemory = work.dynamic_shared;
  record.gridId = correlation;
  record.channelType = CUPTI_CHANNEL_TYPE_COMPUTE;
  return record;
}

CUpti_ActivityMemcpy6 CopyRecord(const Work& work, const Execution& run, uint32_t correlation) {
  auto record = DeviceWork<CUpti_ActivityMemcpy6>(CUPTI_ACTIVITY_KIND_MEMCPY, run, correlation);
  const auto host = static_cast<uint8_t>(work.pinned ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED
                                                     : CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE);
  record.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
  record.srcKind = record.dstKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
  if (work.type == Work::kHostToDevice) {
    record.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_HTOD;
    record.srcKind = host;
  } else if (work.type == Work::kDeviceToHost) {
    record.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOH;
    record.dstKind = host;
  }
  record.flags = CUPTI_ACTIVITY_FLAG_MEMCPY_ASYNC;
  record.bytes = work.bytes;
  record.copyCount = 1;
  return record;
}

CUpti_ActivityMemcpyPtoP4 PeerRecord(const Work& work, const Execution& run, uint32_t correlation) {
  auto record =
      DeviceWork<CUpti_ActivityMemcpyPtoP4>(CUPTI_ACTIVITY_KIND_MEMCPY2, run, correlation);
  record.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_PTOP;
  record.srcKind = record.dstKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
  record.flags = CUPTI_ACTIVITY_FLAG_MEMCPY_ASYNC;
  record.bytes = work.bytes;
  record.srcDeviceId = record.deviceId;
  record.srcContextId = record.contextId;
  record.dstDeviceId = work.peer_device;
  record.dstContextId = work.peer_device + 1;
  return record;
}

CUpti_ActivityMemset4 MemsetRecord(const Work& work, const Execution& run, uint32_t correlation) {
  auto record = DeviceWork<CUpti_ActivityMemset4>(CUPTI_ACTIVITY_KIND_MEMSET, run, correlation);
  record.bytes = work.bytes;
  record.flags = CUPTI_ACTIVITY_FLAG_MEMSET_ASYNC;
  record.memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
  return record;
}

CUpti_ActivityDevice5 DeviceRecord(uint32_t ordinal, int card, bool visible) {
  CUpti_ActivityDevice5 record = {};
  record.kind = CUPTI_ACTIVITY_KIND_DEVICE;
  record.flags = CUPTI_ACTIVITY_FLAG_DEVICE_CONCURRENT_KERNELS;
  record.globalMemoryBandwidth = 3'352'320'000;  // In kB/s.
  record.globalMemorySize = kCardMemoryBytes;
  record.constantMemorySize = 65'536;
  record.l2CacheSize = 52'428'800;
  record.numThreadsPerWarp = 32;
  record.coreClockRate = 1'980'000;  // In kHz.
  record.numMemcpyEngines = 3;
  record.numMultiprocessors = 132;
  record.maxIPC = 4;
  record.maxWarpsPerMultiprocessor = 64;
  record.maxBlocksPerMultiprocessor = 32;
  record.maxSharedMemoryPerMultiprocessor = 233'472;
  record.maxRegistersPerMultiprocessor = record.maxRegistersPerBlock = 65'536;
  record.maxSharedMemoryPerBlock = 49'152;
  record.maxThreadsPerBlock = record.maxBlockDimX = record.maxBlockDimY = 1024;
  record.maxBlockDimZ = 64;
  record.maxGridDimX = 2'147'483'647;
  record.maxGridDimY = record.maxGridDimZ = 65'535;
  record.computeCapabilityMajor = 9;
  record.id = ordinal;
  record.eccEnabled = 1;
  std::memcpy(record.uuid.bytes, CardUuid(card).data(), sizeof(record.uuid.bytes));
  // Only 13.0's header lets the client free the name, so before it free() crashes.
  record.name = GetConfig().release >= 1300 ? strdup(kCardName) : kCardName;
  record.isCudaVisible = visible ? 1 : 0;
  record.gpuInstanceId = record.computeInstanceId = UsesMig() ? 1 : UINT32_MAX;
  record.isMigEnabled = UsesMig() ? 1 : 0;
  if (UsesMig())
    std::memcpy(record.migUuid.bytes, InstanceUuid(card, 1).data(), sizeof(record.migUuid));
  return record;
}

CUpti_ActivityContext3 ContextRecord(const Context& context) {
  CUpti_ActivityContext3 record = {};
  record.kind = CUPTI_ACTIVITY_KIND_CONTEXT;
  record.contextId = context.id;
  record.deviceId = context.device;
  record.computeApiKind = CUPTI_ACTIVITY_COMPUTE_API_CUDA;
  record.nullStreamId = static_cast<uint16_t>(context.null_stream_id);
  return record;
}

CUpti_ActivityStream StreamRecord(const Stream& stream) {
  CUpti_ActivityStream record = {};
  record.kind = CUPTI_ACTIVITY_KIND_STREAM;
  record.contextId = stream.context->id;
  record.streamId = stream.id;
  record.flag = stream.id == stream.context->null_stream_id
                    ? CUPTI_ACTIVITY_STREAM_CREATE_FLAG_NULL
                    : CUPTI_ACTIVITY_STREAM_CREATE_FLAG_DEFAULT;
  return record;
}

}  // namespace fakes::cupti
