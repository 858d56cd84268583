#include "client/import/nsight/nsight_trace.h"

namespace planetrace {

std::optional<int> NsightTrace::FindProcess(int64_t global_id) const {
  const auto found = processes_.find(global_id >> kNsightIdBits);
  return found == processes_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<int> NsightTrace::ProcessOf(std::optional<int64_t> global_id) {
  constexpr size_t kMaxProcesses = 2048;
  // Some rows, such as those of unified memory, name no process.
  const int64_t id = global_id.value_or(0);
  if (id == 0 && processes_.size() == 1) return 0;
  if (const std::optional<int> known = FindProcess(id)) return known;
  if (processes_.size() == kMaxProcesses) {
    ++trace().excess_events;
    return std::nullopt;
  }
  const int64_t pid = LowNsightId(id >> kNsightIdBits);
  trace().pids.push_back({.text = absl::StrCat(pid), .number = pid});
  return processes_[id >> kNsightIdBits] = static_cast<int>(trace().pids.size() - 1);
}

absl::Status NsightTrace::ReadEvents(SqliteFile::Query query,
                                     absl::FunctionRef<absl::Status(const SqliteRow&)> take) {
  read_tables_.emplace(query.table);
  query.columns.insert(query.columns.begin(), {"start", "end"});
  if (!file_.HasTable(query.table)) return absl::OkStatus();
  Progress progress(absl::StrCat("Reading ", query.table, " of ", trace().path.string()));
  uint64_t rows = 0;
  return file_.Read(query, [&](const SqliteRow& row) {
    constexpr uint64_t kRowsPerAdvance = 1 << 14;
    constexpr uint64_t kUsualRowBytes = 64;
    if (++rows % kRowsPerAdvance == 0) progress.Advance(kRowsPerAdvance * kUsualRowBytes);
    return take(row);
  });
}

std::vector<std::string> NsightTrace::UnreadTables() {
  std::vector<std::string> unread;
  for (const std::string& table : file_.tables()) {
    if (!read_tables_.contains(table) && file_.ColumnsOf(table).contains("start") &&
        file_.HasRows(table)) {
      unread.push_back(table);
    }
  }
  return unread;
}

absl::Status NsightTrace::Write(const TracePlace& place, std::optional<int64_t> start_ns,
                                std::optional<int64_t> end_ns, absl::string_view name,
                                const std::vector<NamedStat>& stats) {
  // CUPTI gives the time 0 to work that it could not time.
  if (!start_ns || !end_ns || *end_ns < *start_ns || *start_ns <= -kLatestImportNs ||
      *end_ns >= kLatestImportNs || (place.device && *end_ns == 0)) {
    ++trace().untimed_events;
    return absl::OkStatus();
  }
  return stager_.Write(place, absl::int128(*start_ns) * 1000,
                       absl::int128(*end_ns - *start_ns) * 1000, name, stats);
}

int64_t NsightTrace::LatestNs() {
  const TraceEras::Era& era = stager_.eras()[stager_.eras().Largest()];
  return era.origin_ns + era.latest_ps / 1000;
}

}  // namespace planetrace
