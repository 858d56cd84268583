#include "client/import/nsight/nsight_import.h"

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "client/import/nsight/nsight_cuda.h"
#include "client/import/nsight/nsight_nvtx.h"
#include "client/import/nsight/nsight_ranks.h"
#include "client/import/trace/torch_event.h"
#include "client/session/import_marks.h"
#include "proto/base/command_line.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/xplane/vocabulary.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

constexpr char kNsightStrings[] = "StringIds";

std::string NsightText(absl::string_view text) { return ValidUtf8(text.substr(0, 1024)); }

void ReadNames(NsightTrace& nsight) {
  StagedTrace& trace = nsight.trace();
  SqliteFile& file = nsight.file();
  file.Visit({"PROCESSES", {"globalPid", "name"}}, [&](const SqliteRow& row) {
    if (const auto process = nsight.FindProcess(row.Integer("globalPid").value_or(0))) {
      TracePid& pid = trace.pids[*process];
      pid.labels = NsightText(row.Text("name"));  // A title may have a rank after its first word.
      pid.name = ProgramAndScriptOfText(pid.labels);
    }
  });
  size_t threads = 0;
  file.Visit({"ThreadNames", {"globalTid"}, {"nameId"}}, [&](const SqliteRow& row) {
    const int64_t thread = row.Integer("globalTid").value_or(0);
    const std::optional<int> process = nsight.FindProcess(thread);
    if (!process || ++threads > kMaxTraceTableSize) return;
    trace.pids[*process].thread_names[LowNsightId(thread)] = NsightText(row.Text("nameId"));
  });
  file.Visit({"TARGET_INFO_SYSTEM_ENV", {"name", "value"}}, [&](const SqliteRow& row) {
    if (row.Text("name") == "Hostname") trace.host_name = NsightText(row.Text("value"));
  });
}

// Events name a GPU by CUDA's number for it, and its description by Nsight's own.
void ReadGpus(NsightTrace& nsight) {
  std::map<int64_t, Chunk> gpus;
  nsight.file().Visit(
      {"TARGET_INFO_GPU", {"id", "name", "totalMemory", "smCount", "computeMajor", "computeMinor"}},
      [&](const SqliteRow& row) {
        const int64_t id = row.Integer("id").value_or(-1);
        if (!IsDeviceNumber(id)) return;
        ChunkBuilder plane("");
        plane.AddPlaneStat({stat::kGpuName, StatValue::Text(NsightText(row.Text("name")))});
        plane.AddPlaneStat({stat::kDeviceVendor, StatValue::Text("Nvidia")});
        if (const auto bytes = row.Integer("totalMemory")) {
          plane.AddPlaneStat({stat::kMemorySize, StatValue::Uint(*bytes)});
        }
        for (const auto& [column, key] : {std::pair{"smCount", stat::kCoreCount},
                                          {"computeMajor", stat::kComputeMajor},
                                          {"computeMinor", stat::kComputeMinor}}) {
          if (const auto value = row.Integer(column)) {
            plane.AddPlaneStat({key, StatValue::Int(*value)});
          }
        }
        gpus[id] = plane.Finish();
      });
  std::map<int64_t, Chunk>& descriptions = nsight.trace().device_descriptions = gpus;
  nsight.file().Visit({"TARGET_INFO_CUDA_DEVICE", {"gpuId", "cudaId"}}, [&](const SqliteRow& row) {
    const auto gpu = gpus.find(row.Integer("gpuId").value_or(-1));
    const int64_t number = row.Integer("cudaId").value_or(-1);
    if (gpu != gpus.end() && IsDeviceNumber(number)) descriptions[number] = gpu->second;
  });
}

// Nsight's warnings are the only sign that it lost events of its own.
void ReadDiagnostics(NsightTrace& nsight) {
  static const LazyRE2 kLoss = {R"((?i)\b(dropped|lost)\b)"};
  constexpr int64_t kWarning = 2;
  constexpr int64_t kError = 3;
  constexpr size_t kMaxDiagnostics = 4;
  StagedTrace& trace = nsight.trace();
  absl::flat_hash_set<std::string> seen;
  nsight.file().Visit(
      {"DIAGNOSTIC_EVENT", {"severity", "text", "globalPid"}}, [&](const SqliteRow& row) {
        const int64_t severity = row.Integer("severity").value_or(0);
        // It also warns of each shell and launcher that never used CUDA.
        if ((severity != kWarning && severity != kError) ||
            (LowNsightId(row.Integer("globalPid").value_or(0) >> kNsightIdBits) != 0 &&
             !nsight.FindProcess(row.Integer("globalPid").value_or(0)))) {
          return;
        }
        const std::string text = NsightText(row.Text("text"));
        if (RE2::PartialMatch(text, *kLoss)) {
          trace.shortfalls = "Nsight Systems warned: " + text;
        } else if (seen.size() < kMaxDiagnostics && seen.insert(text).second) {
          trace.notes.push_back((severity == kError ? kProfilerErrorNote : kProfilerWarningNote) +
                                text);
        }
      });
}

int64_t StartOfSessionNs(SqliteFile& file) {
  int64_t start_ns = 0;
  file.Visit({"TARGET_INFO_SESSION_START_TIME", {"utcEpochNs"}},
             [&](const SqliteRow& row) { start_ns = row.Integer("utcEpochNs").value_or(0); });
  return IsCalendarTime(start_ns) && start_ns < kLatestImportNs ? start_ns : 0;
}

std::string ListOfTables(std::vector<std::string> tables) {
  constexpr size_t kMaxListed = 8;
  if (tables.size() > kMaxListed) {
    tables.resize(kMaxListed);
    tables.emplace_back("others");
  }
  return NsightText(absl::StrJoin(tables, ", "));
}

absl::Status NoNsightEventsError(NsightTrace& nsight) {
  const StagedTrace& trace = nsight.trace();
  if (!nsight.file().damage().empty()) return absl::DataLossError(nsight.file().damage());
  const std::string start = trace.path.string() + " is an Nsight Systems export ";
  if (trace.untimed_events > 0)
    return absl::DataLossError(start + "whose events have no usable time");
  return absl::DataLossError(start +
                             "with no CUDA or NVTX events: profile with nsys --trace=cuda,nvtx");
}

}  // namespace

absl::StatusOr<std::vector<TraceWindow>> StageNsightExport(InputFile& input) {
  ASSIGN_OR_RETURN(SqliteFile file, SqliteFile::Open(input, kNsightStrings));
  if (!file.HasTable(kNsightStrings) && !file.HasTable("NVTX_EVENTS")) {
    return absl::NotFoundError(
        ForeignFileError(input.path(), "an SQLite database that Nsight Systems did not write")
            .message());
  }
  ASSIGN_OR_RETURN(ImportedHost scratch, ImportedHost::Create());
  NsightTrace nsight(std::move(file), std::move(scratch));
  nsight.trace().path = input.path();
  RETURN_IF_ERROR(StageNsightCuda(nsight));
  RETURN_IF_ERROR(StageNsightNvtx(nsight));
  if (nsight.trace().groups.empty()) return NoNsightEventsError(nsight);
  RETURN_IF_ERROR(StageNsightOverhead(nsight));
  if (const std::vector<std::string> unread = nsight.UnreadTables(); !unread.empty()) {
    nsight.trace().notes.push_back("these tables of the export are not read: " +
                                   ListOfTables(unread));
  }
  ReadNames(nsight);
  ReadGpus(nsight);
  ReadDiagnostics(nsight);
  const NsightRankClues clues = ReadNsightRankClues(nsight);
  const int64_t start_ns = StartOfSessionNs(nsight.file());

  ASSIGN_OR_RETURN(StagedTrace staged, std::move(nsight.stager()).Finish());
  // With --ts-normalize, its times count from 1970 already.
  if (!IsCalendarTime(std::abs(staged.origin_ns))) staged.base_ns = start_ns;
  staged.damage = nsight.file().damage();
  staged.faults.size = nsight.file().size();
  std::vector<TraceWindow> windows =
      WindowOfEachPid(std::make_shared<StagedTrace>(std::move(staged)));
  if (windows.empty()) return absl::DataLossError(input.path().string() + " has no usable events");
  AssignNsightRanks(clues, windows);
  return windows;
}

}  // namespace planetrace
