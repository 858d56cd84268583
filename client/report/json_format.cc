// JSON, and the page, which is the same JSON with a script that draws it.
#include "absl/strings/str_replace.h"
#include "client/report/formats.h"
#include "client/report/json_writer.h"
#include "client/report/picture_json.h"
#include "client/session/fold_lines.h"
#include "generated_report_page.h"

namespace planetrace::report {
namespace {

constexpr size_t kMaxPageDataBytes = 4'400'000;
constexpr size_t kMaxPictureBytes = 2'000'000;
constexpr size_t kMaxPageTextBytes = 600;
constexpr size_t kFlushBytes = 1 << 16;

const char* UnitName(Unit unit) {
  constexpr const char* kNames[] = {"text",         "name",       "frame",       "number",
                                    "count",        "time",       "time_change", "share",
                                    "share_change", "time_parts", "bytes",       "byte_rate"};
  return kNames[static_cast<int>(unit)];
}

// Without an output it makes the page's data, which has rows as arrays and long texts abridged.
class JsonReport : JsonWriter {
 public:
  JsonReport(const Report& report, OutputFile* output)
      : JsonWriter(output == nullptr ? kMaxPageTextBytes : SIZE_MAX),
        report_(report),
        output_(output) {}

  // What has not gone to the output.
  std::string Write() {
    writer_.StartObject();
    WriteFacts();
    Objects("findings", report_.findings, [&](const Finding& finding) { WriteFinding(finding); });
    WriteVerdict(report_.verdict);
    if (report_.gate) Object("gate", [&] { WriteGate(*report_.gate); });
    if (is_page()) {
      Put("headline", report_.Headline());
      Objects("tables", report_.tables, [&](const Table& table) { WritePageTable(table); });
      WriteHeatMap(report_.heat_map);
    } else {
      Objects("jobs", report_.jobs, [&](const Job& job) { WriteJob(job); });
      for (const Table& table : report_.tables) WriteRowsAsObjects(table);
      Object("omitted_rows", [&] {
        for (const Table& table : report_.tables) Put(table.key.c_str(), table.omitted);
      });
    }
    writer_.EndObject();
    return Take();
  }

 private:
  bool is_page() const { return output_ == nullptr; }

  void WriteFacts() {
    Put("format_version", 1);
    Put("name", report_.name);
    Put("view", report_.view);
    if (!report_.baseline.empty()) Put("baseline", report_.baseline);
    Put("from_ns", report_.from_ns);
    Put("duration_ns", report_.duration_ns);
    Put("events", report_.events);
    Put("dropped", report_.dropped);
    Put("samples", report_.samples);
    Put("idle_threads", report_.idle_threads);
    List("missing", report_.missing);
    List("notes", report_.notes);
  }

  void WriteVerdict(const Verdict& verdict) {
    if (report_.findings.empty() && !verdict.without_findings.empty()) {
      Put("verdict", verdict.without_findings);
    }
    List("checked", verdict.checked);
    List("not_checked", verdict.not_checked);
  }

  void WriteGate(const Gate& gate) {
    Put("verdict", std::string(NameOf(gate.verdict)));
    Put("summary", gate.summary);
    Put("limit", gate.limit);
    if (is_page()) return List("lines", gate.Lines());
    Objects("jobs", gate.jobs, [&](const JobVerdict& job) {
      const StepChange step = job.measured.value_or(StepChange{kBlank, kBlank, kBlank, kBlank});
      Put("job", job.job);
      Put("verdict", std::string(NameOf(job.verdict)));
      Put("summary", job.summary);
      Put("steps", job.steps);
      Put("baseline_steps", job.baseline_steps);
      Put("step_ns", step.ns);
      Put("baseline_step_ns", step.baseline_ns);
      Put("change", step.change);
      Put("noise", step.noise);
      Objects("grew", job.grew, [&](const Growth& growth) {
        Put("view", growth.view);
        Put("name", growth.name);
        Put("time_ns", growth.ns);
        Put("baseline_time_ns", growth.baseline_ns);
      });
      List("notes", job.notes);
    });
  }

  void WriteJob(const Job& job) {
    Put("job", job.name);
    Put("processes", job.processes.size());
    Put("world_size", job.world_size > 0 ? static_cast<double>(job.world_size) : kBlank);
    List("uncaptured_ranks", job.uncaptured_ranks,
         [&](const RankRange& range) { Tuple(range.first, range.second); });
  }

  void WriteFinding(const Finding& finding) {
    Put("kind", finding.kind);
    Put("summary", finding.summary);
    List("evidence", finding.evidence);
    List("ranks", finding.ranks);
    Put("cause", std::string(NameOf(finding.cause)));
    if (finding.speedup) Put("speedup", *finding.speedup);
    if (is_page()) Put("gain", report_.GainOf(finding));
    Put("advice", finding.advice);
    if (finding.stage) Put("stage", *finding.stage);
    if (!is_page()) Objects("causes", finding.causes, [&](auto& cause) { WriteCause(cause); });
    if (!finding.job.empty()) Put("job", finding.job);
    if (!finding.process.empty()) {
      Put("process", finding.process);
      Put("host", finding.host);
      Put("rank", finding.rank == kNoRank ? kBlank : finding.rank);
      Put("pid", finding.pid);
    }
    const FindingPictures* pictures = PicturesOf(report_.pictures, finding);
    if (is_page() && pictures != nullptr) WritePictures(*pictures, *this);
  }

  void WriteCause(const Cause& cause) {
    Put("view", cause.view);
    Put("name", cause.name);
    Put("own_ns", cause.own_ns);
    Put("peers_ns", cause.peers_ns);
    Put("source", std::string(cause.is_sampled ? "samples" : "timed"));
    List("stack", cause.stack);
  }

  void WriteParts(const std::vector<Part>& parts) {
    writer_.StartObject();
    for (const Part& part : parts) {
      Put(part.name);
      Put(part.ns);
    }
    writer_.EndObject();
  }

  void WriteCell(const Table& table, const TableRow& row, size_t column) {
    const double cell = row.cells[column];
    const Unit unit = table.columns[column].unit;
    if (IsText(unit)) return Put(table.TextOf(cell));
    if (unit == Unit::kTimeParts && !std::isnan(cell)) return WriteParts(table.PartsOf(cell));
    Put(is_page() && (unit == Unit::kTime || unit == Unit::kTimeChange) ? std::round(cell) : cell);
  }

  void WriteRowsAsObjects(const Table& table) {
    const std::vector<int> depths = table.Depths();
    List(table.key.c_str(), table.rows, [&](const TableRow& row) {
      writer_.StartObject();
      if (table.is_tree) {
        const auto id = &row - table.rows.data();
        Put("id", id);
        Put("parent", row.parent == kNoParent ? kBlank : row.parent);
        Put("depth", depths[id]);
      }
      for (size_t i = 0; i < row.cells.size(); ++i) {
        writer_.Key(table.columns[i].Key().c_str());
        WriteCell(table, row, i);
      }
      writer_.EndObject();
      if (buffer_.GetSize() >= kFlushBytes) output_->Write(Take());
    });
  }

  void WritePageTable(const Table& table) {
    Put("key", table.key);
    Put("title", table.title);
    Put("why_empty", table.why_empty);
    Put("omitted", table.omitted);
    Objects("columns", table.columns, [&](const Column& column) {
      Put("name", column.name);
      Put("unit", std::string(UnitName(column.unit)));
      Put("is_detail", column.use == Column::kDetail ? 1 : 0);
    });
    List("rows", table.rows, [&](const TableRow& row) {
      writer_.StartArray();
      for (size_t i = 0; i < row.cells.size(); ++i) WriteCell(table, row, i);
      writer_.EndArray();
    });
    if (table.is_tree) List("parents", table.rows, [&](const TableRow& row) { Put(row.parent); });
  }

  void WriteHeatMap(const HeatMap& map) {
    List("first_steps", map.columns, [&](const auto& column) { Put(column.first); });
    List("last_steps", map.columns, [&](const auto& column) { Put(column.second); });
    Objects("strips", map.strips, [&](const HeatMap::Strip& strip) {
      Put("process", strip.process);
      List("step", strip.step_ns);
      List("work", strip.work_ns);
    });
  }

  const Report& report_;
  OutputFile* output_;
};

// With no '<' left, no name can end the element that holds the data.
std::string ForScriptElement(const std::string& json) {
  return absl::StrReplaceAll(json, {{"<", "\\u003c"}});
}

std::string PageData(const Report& report) {
  return ForScriptElement(JsonReport(report, nullptr).Write());
}

// Keeps the first that fit. Returns whether any did not.
bool DropPicturesBeyond(size_t max_bytes, Pictures& pictures) {
  size_t bytes = 0;
  return std::erase_if(pictures, [&](const auto& entry) {
           JsonWriter json(kMaxPageTextBytes);
           json.Object([&] { WritePictures(*entry, json); });
           bytes += ForScriptElement(json.Take()).size();
           return bytes > max_bytes;
         }) > 0;
}

}  // namespace

void WriteJson(const Report& report, OutputFile& output) {
  output.Write(JsonReport(report, &output).Write() + "\n");
}

void WriteHtml(Report report, OutputFile& output) {
  report.missing = FoldLines(report.missing);
  report.notes = FoldLines(report.notes);
  if (DropPicturesBeyond(kMaxPictureBytes, report.pictures)) {
    report.notes.emplace_back("Some findings' pictures are left out, to keep this page small.");
  }
  size_t top = 0;
  for (const Table& table : report.tables) top = std::max(top, table.rows.size());
  std::string data = PageData(report);
  while (data.size() > kMaxPageDataBytes && (top /= 2) > 0) {
    for (Table& table : report.tables) {
      const size_t rows = table.rows.size() + table.omitted;
      // A row that is kept brings its ancestors, of which a deep tree has very many.
      if (table.rows.size() > top) Arrange({.max_depth = static_cast<int>(top), .top = top}, table);
      table.omitted = rows - table.rows.size();
    }
    data = PageData(report);
  }
  output.Write(kPageBeforeData);
  output.Write(data);
  output.Write(kPageAfterData);
}

}  // namespace planetrace::report
