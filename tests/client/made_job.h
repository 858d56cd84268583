#pragma once

#include <gmock/gmock.h>

#include <optional>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/report/report.h"
#include "client/scan/scan.h"
#include "proto/xplane/stack_table_builder.h"
#include "proto/xplane/vocabulary.h"
#include "tests/support/session_builder.h"

namespace planetrace::report {

inline NamedStat Int(absl::string_view key, int64_t value) { return {key, StatValue::Int(value)}; }
inline NamedStat Text(absl::string_view key, absl::string_view value) {
  return {key, StatValue::Text(value)};
}

// A session whose times are in microseconds. Each event goes to the last process.
class MadeJob {
 public:
  static constexpr int kMainThread = 100;

  MadeJob() { builder_.manifest().set_stop_ns(SessionBuilder::kStartNs); }

  // The window's first `history_us` come from the history.
  void SetWindow(int64_t us, int64_t history_us) {
    builder_.manifest().set_stop_ns(SessionBuilder::kStartNs + us * 1000);
    builder_.manifest().set_history_until_ns(SessionBuilder::kStartNs + history_us * 1000);
  }
  void AddHost(const std::string& name, int64_t clock_bound_ns = 0) {
    Flush();
    builder_.AddHost(name).mutable_clock()->set_error_bound_ns(clock_bound_ns);
  }
  v1::Process& AddRank(int rank) {
    Flush();
    if (builder_.manifest().hosts().empty()) AddHost("node");
    return builder_.AddProcess(kMainThread, rank);
  }

  void Add(LineKind kind, int64_t start_us, int64_t us, const std::string& name,
           const std::vector<NamedStat>& stats = {}, int line = kMainThread) {
    ChunkBuilder& plane = kind == LineKind::kStream ? gpu_ : host_;
    plane.Add(plane.RunOf({line, kind, "", SessionBuilder::kStartNs}), start_us * 1'000'000,
              us * 1'000'000, name, stats);
    if (plane.IsFull()) Flush();
  }
  void AddStep(int64_t number, int64_t start_us, int64_t us, LineKind kind = LineKind::kScopes) {
    Add(kind, start_us, us, "train", {Int(stat::kIsRoot, 1), Int(stat::kStepNumber, number)});
  }

  // A row of samples, of which each stands for a millisecond. `stack` has the outermost frame
  // first, like "job.py:1:5 main;libz.so deflate": a file, its function's first line and the
  // running one.
  void AddSamples(int64_t start_us, int64_t us, const std::string& stack, Sample sample = {},
                  int line = kMainThread, const std::string& thread_name = "") {
    for (const absl::string_view text : absl::StrSplit(stack, ';', absl::SkipEmpty())) {
      const std::pair<absl::string_view, absl::string_view> words = absl::StrSplit(text, ' ');
      const std::vector<std::string> place = absl::StrSplit(words.first, ':');
      const bool is_python = place.size() == 3;
      sample.stack =
          stacks_.Push(sample.stack,
                       {is_python ? FrameKind::kPython : FrameKind::kNative, words.second, place[0],
                        is_python ? std::stoi(place[1]) : 0, is_python ? std::stoi(place[2]) : 0});
    }
    sample.count = std::max<int64_t>(us / 1000, 1);
    samples_.Add(samples_.RunOf({line, LineKind::kSamples, thread_name, SessionBuilder::kStartNs}),
                 start_us * 1'000'000, us * 1'000'000, NameOf(sample.activity), StatsOf(sample));
  }
  void Flush() {
    for (ChunkBuilder* plane : {&host_, &gpu_, &samples_}) {
      if (plane->row_count() == 0) continue;
      Chunk chunk = plane->Finish();
      if (plane == &samples_) chunk.stacks = stacks_.Finish();
      builder_.AddChunk(chunk);
    }
  }

  Session& session() {
    Flush();
    if (!session_) session_ = builder_.Open();
    return *session_;
  }
  absl::StatusOr<std::unique_ptr<Profile>> TryScan(const Selection& selection = {}) {
    return Scan(session(), selection);
  }
  Report View(const Request& request, const Selection& selection = {}, MadeJob* old = nullptr) {
    Report report = Draft(**TryScan(selection), request);
    const Report baseline = old == nullptr ? Report() : Draft(**old->TryScan(), request);
    Finish(request, old == nullptr ? nullptr : &baseline, report);
    return report;
  }

  std::filesystem::path scratch() const { return builder_.scratch(); }

 private:
  SessionBuilder builder_;
  ChunkBuilder host_{kHostPlane};
  ChunkBuilder gpu_{"/device:GPU:0"};
  ChunkBuilder samples_{kHostPlane};
  StackTableBuilder stacks_;
  std::optional<Session> session_;
};

inline Sample Blocked(absl::string_view system_call) {
  return {.activity = ThreadActivity::kBlocked, .system_call = system_call};
}

// The rank of each finding.
inline std::vector<int> Blamed(const Report& report) {
  std::vector<int> ranks;
  for (const Finding& finding : report.findings) ranks.push_back(finding.rank);
  return ranks;
}

// Each finding as its kind and the ranks at fault: "straggler 6,7".
inline std::vector<std::string> Verdicts(const Report& report) {
  std::vector<std::string> verdicts;
  for (const Finding& finding : report.findings) {
    verdicts.push_back(absl::StrCat(finding.kind, " ", absl::StrJoin(finding.ranks, ",")));
  }
  return verdicts;
}

inline std::vector<std::string> Summaries(const Report& report) {
  std::vector<std::string> summaries;
  for (const Finding& finding : report.findings) summaries.push_back(finding.summary);
  return summaries;
}

// Each row as its cells between '|', indented by its depth, with times in microseconds.
inline std::vector<std::string> Rows(const Table& table, const std::vector<std::string>& columns) {
  std::vector<std::string> rows;
  const std::vector<int> depths = table.Depths();
  for (const TableRow& row : table.rows) {
    std::string line(depths[rows.size()], ' ');
    for (const std::string& name : columns) {
      const Unit unit = table.columns.at(table.Find(name)).unit;
      const double cell = row.cells[table.Find(name)];
      const double scale = unit == Unit::kTime || unit == Unit::kTimeChange ? 1000 : 1;
      absl::StrAppend(&line, &name == columns.data() ? "" : "|",
                      IsText(unit) ? table.TextOf(cell) : absl::StrCat(cell / scale));
    }
    rows.push_back(line);
  }
  return rows;
}

inline std::vector<std::string> Rows(const Report& report,
                                     const std::vector<std::string>& columns) {
  return Rows(report.tables[0], columns);
}

}  // namespace planetrace::report
