// The names of planes, lines, events and stats that XProf or planetrace gives a meaning to.
#pragma once

#include "absl/strings/string_view.h"

namespace planetrace {

inline constexpr char kHostPlane[] = "/host:CPU";
inline constexpr char kGpuPlanePrefix[] = "/device:GPU:";
inline constexpr char kTaskEnvironmentPlane[] = "Task Environment";
inline constexpr char kCounterLine[] = "_counters_";

// The events of kPhases lines.
inline constexpr absl::string_view kLoadingPhase = "loading";
inline constexpr absl::string_view kForwardPhase = "forward";
inline constexpr absl::string_view kBackwardPhase = "backward";
inline constexpr absl::string_view kOptimizerPhase = "optimizer";
// The events of kPauses lines.
inline constexpr absl::string_view kGarbageCollection = "garbage collection";
inline constexpr absl::string_view kCompilation = "compilation";

namespace stat {

// Steps and flows. XProf reads kIsRoot, kStepNumber and the two types only as int64.
inline constexpr absl::string_view kIsRoot = "_r";
inline constexpr absl::string_view kStepNumber = "step_num";
inline constexpr absl::string_view kProducerType = "_pt";
inline constexpr absl::string_view kProducerId = "_p";
inline constexpr absl::string_view kConsumerType = "_ct";
inline constexpr absl::string_view kConsumerId = "_c";

// On an event that the window or a loss cut short; the value says which.
inline constexpr absl::string_view kCut = "cut";
inline constexpr absl::string_view kCounterValue = "value";

// Stack samples.
inline constexpr absl::string_view kStack = "stack";
inline constexpr absl::string_view kSampleCount = "samples";
inline constexpr absl::string_view kSystemCall = "system_call";
inline constexpr absl::string_view kGilHolder = "gil_holder";

// Pauses: the oldest generation that was collected; what was compiled, and by which compiler.
inline constexpr absl::string_view kGeneration = "generation";
inline constexpr absl::string_view kCompiledFunction = "function";
inline constexpr absl::string_view kCompiler = "compiler";

// Launches and device events.
inline constexpr absl::string_view kCorrelationId = "correlation_id";
inline constexpr absl::string_view kDeviceId = "device_id";
inline constexpr absl::string_view kContextId = "context_id";
inline constexpr absl::string_view kTfOp = "tf_op";
inline constexpr absl::string_view kNvtxRange = "nvtx_range";
inline constexpr absl::string_view kLevelPrefix = "level ";
inline constexpr absl::string_view kGraphId = "cuda_graph_id";
inline constexpr absl::string_view kGraphNodeId = "cuda_graph_node_id";
inline constexpr absl::string_view kKernelDetails = "kernel_details";
inline constexpr absl::string_view kMemcpyDetails = "memcpy_details";
inline constexpr absl::string_view kMemsetDetails = "Memset_details";
inline constexpr absl::string_view kMemallocDetails = "memalloc_details";
inline constexpr absl::string_view kMemfreeDetails = "MemFree_details";

// XLA's annotations. The instruction is not under XLA's own key, `hlo_op`: XProf passes over an
// event that has that one, unless the profile holds the compiled program too.
inline constexpr absl::string_view kHloInstruction = "hlo_instruction";
inline constexpr absl::string_view kHloModule = "hlo_module";
inline constexpr absl::string_view kXlaPrefix = "prefix";

// Collectives. The first three together match one across ranks.
inline constexpr absl::string_view kCommunicator = "comm_id";
inline constexpr absl::string_view kCollective = "collective";
inline constexpr absl::string_view kCollectiveSequence = "collective_seq";
inline constexpr absl::string_view kCommunicatorRank = "comm_rank";
inline constexpr absl::string_view kCommunicatorSize = "comm_size";
inline constexpr absl::string_view kCollectiveBytes = "collective_bytes";
inline constexpr absl::string_view kCollectiveType = "dtype";
// The group's name, and its members' ranks in the job as ranges, like "0-3,8".
inline constexpr absl::string_view kGroupName = "group";
inline constexpr absl::string_view kGroupRanks = "group_ranks";

// PyTorch operators. A backward op has its forward op's sequence number, and names that op's
// thread; `torch_thread` is that same number on the forward op.
inline constexpr absl::string_view kSequenceNumber = "sequence_nr";
inline constexpr absl::string_view kTorchThread = "torch_thread";
inline constexpr absl::string_view kForwardThread = "forward_thread";
inline constexpr absl::string_view kTensorShapes = "shape";

// Plane stats.
inline constexpr absl::string_view kGpuUuid = "gpu_uuid";
inline constexpr absl::string_view kDeviceVendor = "device_vendor";
inline constexpr absl::string_view kGpuName = "gpu_device_name";
inline constexpr absl::string_view kClockRateKhz = "clock_rate";
inline constexpr absl::string_view kCoreCount = "core_count";
inline constexpr absl::string_view kMemoryBandwidth = "memory_bandwidth";
inline constexpr absl::string_view kMemorySize = "memory_size";
inline constexpr absl::string_view kComputeMajor = "compute_cap_major";
inline constexpr absl::string_view kComputeMinor = "compute_cap_minor";
inline constexpr absl::string_view kProfileStartTime = "profile_start_time";
inline constexpr absl::string_view kProfileStopTime = "profile_stop_time";

}  // namespace stat
}  // namespace planetrace
