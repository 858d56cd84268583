#include "client/import/nsight/nsight_cuda.h"

#include <span>

#include "absl/strings/ascii.h"
#include "client/import/trace/torch_event.h"
#include "proto/base/status.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

// By the ids of the export's ENUM_CUDA_MEMCPY_OPER and ENUM_CUDA_MEM_KIND, which older ones lack.
// The last three copies are those of unified memory.
constexpr absl::string_view kNsightCopyNames[] = {
    "Memcpy",     "MemcpyHToD", "MemcpyDToH", "MemcpyHToA", "MemcpyAToH",
    "MemcpyAToA", "MemcpyAToD", "MemcpyDToA", "MemcpyDToD", "MemcpyHToH",
    "MemcpyP2P",  "MemcpyHToD", "MemcpyDToH", "MemcpyDToD"};
constexpr absl::string_view kNsightMemoryKinds[] = {
    "pageable", "pinned", "device", "array", "managed", "device_static", "managed_static"};

absl::string_view NameAt(std::span<const absl::string_view> names, std::optional<int64_t> index,
                         absl::string_view otherwise) {
  const int64_t at = index.value_or(-1);
  return at >= 0 && at < std::ssize(names) ? names[at] : otherwise;
}

absl::string_view MemoryKindIn(const SqliteRow& row, absl::string_view column) {
  return NameAt(kNsightMemoryKinds, row.Integer(column), "unknown");
}

// "cudaLaunchKernel" for "cudaLaunchKernel_v7000". The "_v2" of "cuMemAlloc_v2" is in its name.
absl::string_view WithoutApiVersion(absl::string_view name) {
  constexpr size_t kFewestDigits = 4;
  const size_t mark = name.rfind("_v");
  if (mark == absl::string_view::npos || name.size() < mark + 2 + kFewestDigits) return name;
  const bool is_version = std::all_of(name.begin() + mark + 2, name.end(), absl::ascii_isdigit);
  return is_version ? name.substr(0, mark) : name;
}

class CudaStager {
 public:
  explicit CudaStager(NsightTrace& trace) : trace_(trace) {}

  absl::Status StageCalls(absl::string_view table, LineKind kind) {
    return trace_.ReadEvents(
        {table, {"globalTid", "correlationId"}, {"nameId"}}, [&](const SqliteRow& row) {
          const std::optional<int64_t> thread = row.Integer("globalTid");
          if (kind == LineKind::kOverhead && !trace_.FindProcess(thread.value_or(0))) {
            ++trace_.trace().counts[kProfilerMarksCount];
            return absl::OkStatus();
          }
          const std::optional<int> process = trace_.ProcessOf(thread);
          if (!process) return absl::OkStatus();
          stats_.clear();
          if (kind == LineKind::kCudaApi) AddUnlessZero(row, "correlationId", stat::kCorrelationId);
          const absl::string_view name = WithoutApiVersion(row.Text("nameId"));
          return trace_.Write(
              {.pid = *process, .line = LowNsightId(thread.value_or(0)), .kind = kind},
              row.Integer("start"), row.Integer("end"), name.empty() ? "(unnamed call)" : name,
              stats_);
        });
  }

  absl::Status StageKernels() {
    return StageWork({"CUPTI_ACTIVITY_KIND_KERNEL",
                      {"registersPerThread", "staticSharedMemory", "dynamicSharedMemory", "gridX",
                       "gridY", "gridZ", "blockX", "blockY", "blockZ"},
                      {"demangledName", "shortName"}},
                     [&](const SqliteRow& row) {
                       const auto number = [&](absl::string_view column) {
                         return row.Integer(column).value_or(0);
                       };
                       AddDetails(stat::kKernelDetails, "regs:", number("registersPerThread"),
                                  " static_shared:", number("staticSharedMemory"),
                                  " dynamic_shared:", number("dynamicSharedMemory"),
                                  " grid:", number("gridX"), ",", number("gridY"), ",",
                                  number("gridZ"), " block:", number("blockX"), ",",
                                  number("blockY"), ",", number("blockZ"), " occ_pct:0");
                       absl::string_view name = row.Text("demangledName");
                       if (name.empty()) name = row.Text("shortName");
                       return name.empty() ? "(unnamed kernel)" : name;
                     });
  }

  absl::Status StageCopies() {
    return StageWork(
        {"CUPTI_ACTIVITY_KIND_MEMCPY", {"bytes", "copyKind", "srcKind", "dstKind", "dstDeviceId"}},
        [&](const SqliteRow& row) {
          AddDetails(stat::kMemcpyDetails, "kind_src:", MemoryKindIn(row, "srcKind"),
                     " kind_dst:", MemoryKindIn(row, "dstKind"),
                     " size:", row.Integer("bytes").value_or(0), " dest:",
                     row.Integer("dstDeviceId").value_or(row.Integer("deviceId").value_or(0)),
                     " async:0");
          return NameAt(kNsightCopyNames, row.Integer("copyKind"), kNsightCopyNames[0]);
        });
  }

  absl::Status StageMemsets() {
    return StageWork({"CUPTI_ACTIVITY_KIND_MEMSET", {"bytes", "memKind"}},
                     [&](const SqliteRow& row) -> absl::string_view {
                       AddDetails(stat::kMemsetDetails, "kind:", MemoryKindIn(row, "memKind"),
                                  " num_bytes:", row.Integer("bytes").value_or(0), " async:0");
                       return "Memset";
                     });
  }

  // By default, Nsight times each run of a graph as a whole.
  absl::Status StageGraphs() {
    bool has_any = false;
    RETURN_IF_ERROR(StageWork(
        {"CUPTI_ACTIVITY_KIND_GRAPH_TRACE"}, [&](const SqliteRow& row) -> absl::string_view {
          has_any = true;
          return text_ = absl::StrCat("CUDA graph ", row.Integer("graphId").value_or(0));
        }));
    if (has_any) {
      trace_.trace().notes.emplace_back(
          "each run of a CUDA graph counts as one kernel that computes: for what is in it, profile "
          "with nsys --cuda-graph-trace=node");
    }
    return absl::OkStatus();
  }

  // Each of these is timed as the call that it belongs to, which is an event already.
  absl::Status CountSynchronizations() {
    return trace_.ReadEvents({"CUPTI_ACTIVITY_KIND_SYNCHRONIZATION"}, [&](const SqliteRow&) {
      ++trace_.trace().counts["synchronizations, which repeat their calls"];
      return absl::OkStatus();
    });
  }

 private:
  void AddUnlessZero(const SqliteRow& row, absl::string_view column, absl::string_view key) {
    const int64_t value = row.Integer(column).value_or(0);
    if (value != 0) stats_.push_back({key, StatValue::Int(value)});
  }

  template <typename... Parts>
  void AddDetails(absl::string_view key, const Parts&... parts) {
    text_.clear();
    absl::StrAppend(&text_, parts...);
    stats_.push_back({key, StatValue::Text(text_)});
  }

  // `describe` adds the stats of that kind of work, and returns its name.
  absl::Status StageWork(SqliteFile::Query query,
                         absl::FunctionRef<absl::string_view(const SqliteRow&)> describe) {
    query.columns.insert(query.columns.begin(), {"globalPid", "deviceId", "streamId", "contextId",
                                                 "correlationId", "graphId", "graphNodeId"});
    return trace_.ReadEvents(std::move(query), [&](const SqliteRow& row) {
      const int64_t device = row.Integer("deviceId").value_or(0);
      if (!IsDeviceNumber(device)) {
        ++trace_.trace().untimed_events;
        return absl::OkStatus();
      }
      const std::optional<int> process = trace_.ProcessOf(row.Integer("globalPid"));
      if (!process) return absl::OkStatus();
      stats_.clear();
      AddUnlessZero(row, "correlationId", stat::kCorrelationId);
      AddUnlessZero(row, "graphId", stat::kGraphId);
      AddUnlessZero(row, "graphNodeId", stat::kGraphNodeId);
      const std::string context = absl::StrCat("$$", row.Integer("contextId").value_or(0));
      stats_.push_back({stat::kContextId, StatValue::Text(context)});
      const absl::string_view name = describe(row);
      return trace_.Write({.pid = *process,
                           .device = device,
                           .line = row.Integer("streamId").value_or(0),
                           .kind = LineKind::kStream},
                          row.Integer("start"), row.Integer("end"), name, stats_);
    });
  }

  NsightTrace& trace_;
  std::vector<NamedStat> stats_;
  std::string text_;
};

}  // namespace

absl::Status StageNsightCuda(NsightTrace& trace) {
  CudaStager stager(trace);
  // This table has the driver's calls too.
  RETURN_IF_ERROR(stager.StageCalls("CUPTI_ACTIVITY_KIND_RUNTIME", LineKind::kCudaApi));
  RETURN_IF_ERROR(stager.StageCalls("CUBLAS_EVENTS", LineKind::kScopes));
  RETURN_IF_ERROR(stager.StageCalls("CUDNN_EVENTS", LineKind::kScopes));
  RETURN_IF_ERROR(stager.StageKernels());
  RETURN_IF_ERROR(stager.StageCopies());
  RETURN_IF_ERROR(stager.StageMemsets());
  RETURN_IF_ERROR(stager.StageGraphs());
  return stager.CountSynchronizations();
}

absl::Status StageNsightOverhead(NsightTrace& trace) {
  CudaStager stager(trace);
  RETURN_IF_ERROR(stager.StageCalls("CUPTI_ACTIVITY_KIND_OVERHEAD", LineKind::kOverhead));
  return stager.StageCalls("PROFILER_OVERHEAD", LineKind::kOverhead);
}

}  // namespace planetrace
