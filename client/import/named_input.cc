#include "client/import/named_input.h"

#include <map>
#include <mutex>

#include "client/import/flight/flight_import.h"
#include "client/import/nsight/nsight_import.h"
#include "client/import/on_cores.h"
#include "client/import/rank_names.h"
#include "client/import/samples/folded_import.h"
#include "client/import/samples/sample_import.h"
#include "client/import/samples/speedscope_import.h"
#include "client/import/trace/torch_import.h"
#include "client/import/xspace/xspace_import.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<std::vector<InputFile>> OpenParts(const NamedInput& input) {
  std::vector<InputFile> parts;
  for (const fs::path& path : input.paths) {
    ASSIGN_OR_RETURN(InputFile part, InputFile::Open(path));
    parts.push_back(std::move(part));
  }
  return parts;
}

absl::Status Import(std::vector<InputFile>& parts, NamedInput& input) {
  using Kind = InputFile::Kind;
  const Kind kind = parts.size() == 1 ? parts[0].kind() : Kind::kXSpace;
  if (kind == Kind::kJson || kind == Kind::kSqlite) {
    absl::StatusOr<std::vector<TraceWindow>> staged =
        kind == Kind::kJson ? StageTraceFile(parts[0]) : StageNsightExport(parts[0]);
    if (absl::IsNotFound(staged.status())) {
      input.other_kind = kind == Kind::kJson ? "JSON file" : "database";
    }
    ASSIGN_OR_RETURN(input.windows, std::move(staged));
  } else if (kind == Kind::kSpeedscope) {
    ASSIGN_OR_RETURN(input.hosts, ConvertSpeedscope(parts[0]));
  } else if (kind == Kind::kFoldedStacks) {
    ASSIGN_OR_RETURN(input.hosts, ConvertFoldedStacks(parts[0]));
  } else {
    // In a logdir, the file's name is the host's.
    ASSIGN_OR_RETURN(ImportedHost host,
                     ConvertXSpace(parts, input.is_in_folder ? ProfileStem(input.paths[0]) : ""));
    input.hosts.push_back(std::move(host));
  }
  return absl::OkStatus();
}

void ReadFiles(std::deque<NamedInput>& inputs) {
  FlightImport dumps;
  std::mutex mutex;  // Inputs are opened, and dumps added, one at a time and in their order.
  size_t next = 0;
  ImportOnCores(inputs.size(), [&](size_t /*turn*/) {
    std::unique_lock lock(mutex);
    const size_t index = next++;
    NamedInput& input = inputs[index];
    if (input.paths.empty()) return;
    absl::StatusOr<std::vector<InputFile>> parts = OpenParts(input);
    absl::Status status = parts.status();
    if (parts.ok() && parts->front().kind() == InputFile::Kind::kFlightDump) {
      status = dumps.Add(parts->front(), index);
    } else if (parts.ok()) {
      lock.unlock();
      status = Import(*parts, input);
    }
    if (!status.ok()) input.sessions.emplace_back(status);
  });
  dumps.Convert([&](size_t origin, absl::StatusOr<ImportedHost> host) {
    inputs[origin].Take(std::move(host));
  });
}

void ConvertAllWindows(std::deque<NamedInput>& inputs) {
  std::vector<TraceWindow> windows;
  std::map<const StagedTrace*, NamedInput*> origins;
  for (NamedInput& input : inputs) {
    for (TraceWindow& window : std::exchange(input.windows, {})) {
      origins[window.trace.get()] = &input;
      windows.push_back(std::move(window));
    }
  }
  std::vector<std::vector<TraceWindow>> processes = GroupWindowsByProcess(std::move(windows));
  std::vector<std::pair<NamedInput*, absl::StatusOr<ImportedHost>>> hosts(processes.size());
  ImportOnCores(processes.size(), [&](size_t i) {
    hosts[i] = {origins.at(processes[i][0].trace.get()), ConvertWindows(processes[i])};
    processes[i].clear();  // Frees its scratch files.
  });
  for (auto& [input, host] : hosts) input->Take(std::move(host));
}

// py-spy records no rank.
void RankSampledProcesses(std::deque<NamedInput>& inputs) {
  std::vector<fs::path> paths;
  paths.reserve(inputs.size());
  for (const NamedInput& input : inputs) {
    const bool is_one =
        input.hosts.size() == 1 && input.hosts[0].clues().job_name == kSampledJobName;
    paths.push_back(is_one ? input.paths[0] : "");
  }
  const std::vector<std::optional<int32_t>> ranks = RanksFromNames(paths);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!ranks[i]) continue;
    ImportedHost& host = inputs[i].hosts[0];
    host.clues().rank = ranks[i].value_or(kNoRank);
    host.process().set_rank(host.clues().rank);
    (*host.process().mutable_counts())[kRankFromNameCount] = 1;
  }
}

}  // namespace

void ImportAll(std::deque<NamedInput>& inputs) {
  ReadFiles(inputs);
  RankSampledProcesses(inputs);
  ConvertAllWindows(inputs);
  for (NamedInput& input : inputs) {
    std::stable_sort(input.hosts.begin(), input.hosts.end(),
                     [](auto& a, auto& b) { return a.clues().rank < b.clues().rank; });
  }
}

}  // namespace planetrace
