#include "client/import/trace/torch_category.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"

namespace planetrace {
namespace {

using enum TraceCategory;

TraceCategory CategoryByName(absl::string_view name) {
  // Kineto's ActivityType.h has today's names. The capitalised ones are from before PyTorch 1.13.
  static const auto& categories = *new absl::flat_hash_map<absl::string_view, TraceCategory>{
      {"cpu_op", kOp},
      {"Operator", kOp},
      {"user_annotation", kOp},
      {"python_function", kPython},
      {"cuda_runtime", kApi},
      {"Runtime", kApi},
      {"hpu_op", kApi},
      {"kernel", kKernel},
      {"Kernel", kKernel},
      {"KernelExecution", kKernel},
      {"mtia_ccp_events", kKernel},
      {"Memcpy", kCopy},
      {"Memset", kMemset},
      {"cuda_event", kWait},
      {"graph_event_node", kWait},
      {"graph_host_node", kWait},
      {"User", kDeviceRange},
      {"cuda_profiler_range", kDeviceRange},
      {"mtia_insight", kDeviceRange},
      {"overhead", kOverhead},
      {"Trace", kProfilerMark},
      {"xpu_sync", kRange},  // A host thread's wait, filed under the pid -1.
      {"range", kRange},     // This and the rest are from planetrace's own export.
      {"memory", kMemory},
      {"nccl_collective", kCollective},
      {"distributed_collective", kDistributedCollective},
      {"step_phase", kPhase},
      {"pause", kPause},
      {"fault", kFault},
      {"stack_sample", kStackSample},
  };
  if (const auto found = categories.find(name); found != categories.end()) return found->second;
  // Each vendor puts its own prefix on these, as in "privateuse1_runtime" and "mlu_memcpy".
  static constexpr std::pair<absl::string_view, TraceCategory> kSuffixes[] = {
      {"_runtime", kApi},  {"_driver", kApi}, {"_kernel", kKernel},
      {"_memcpy", kCopy},  {"_sync", kWait},  {"_user_annotation", kDeviceRange},
      {"_memset", kMemset}};
  for (const auto& [suffix, category] : kSuffixes) {
    if (absl::EndsWith(name, suffix)) return category;
  }
  return kUnknown;
}

// Ascend's NPU tasks have no category, but a type such as "AI_CORE" or "NOTIFY_WAIT".
TraceCategory CategoryOfNpuTask(absl::string_view type) {
  for (const absl::string_view word : {"WAIT", "EVENT", "NOTIFY", "MODEL_", "PROFIL"}) {
    if (absl::StrContains(type, word)) return kWait;
  }
  return absl::StrContains(type, "MEMCPY") || absl::StrContains(type, "DMA") ? kCopy : kKernel;
}

TraceCategory CategoryByFields(const JsonRecord& record) {
  const absl::string_view name = record.fields.Text("name");
  const absl::string_view pid = record.fields.Text("pid");
  if (name == "[memory]") return kAllocation;
  if (name == "Record Window End" || absl::StartsWith(name, "Iteration Start: ")) {
    if (!record.fields.Integer("pid")) return kProfilerMark;
  }
  if (absl::EqualsIgnoreCase(pid, "CPU functions")) return kOp;
  if (absl::EqualsIgnoreCase(pid, "CUDA functions")) return kLegacyDeviceOp;
  if (const absl::string_view type = record.args.Text("Task Type"); !type.empty()) {
    return CategoryOfNpuTask(type);
  }
  if (record.args.Integer("device") && record.args.Integer("stream")) return kKernel;
  return absl::StartsWith(name, "ProfilerStep#") ? kOp : kUnknown;
}

}  // namespace

TraceCategory CategoryOfTraceEvent(const JsonRecord& record) {
  const absl::string_view name = record.fields.Text("cat");
  const TraceCategory category = CategoryByName(name);
  if (category == kUnknown) return CategoryByFields(record);
  if (category == kProfilerMark && record.fields.Integer("pid")) return kUnknown;
  // MTIA has one category for all that a device does, and files a queue's waits as runtime calls.
  if (name == "mtia_ccp_events") {
    const absl::string_view command = record.fields.Text("name");
    return absl::StartsWith(command, "event_") ? kWait : command == "dma_request" ? kCopy : kKernel;
  }
  if (name == "mtia_runtime" && record.fields.Text("name") == "synchronize") return kWait;
  return category;
}

}  // namespace planetrace
