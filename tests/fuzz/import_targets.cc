#include "tests/fuzz/import_targets.h"

#include <fcntl.h>
#include <sqlite3.h>

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/import/inputs.h"
#include "client/import/json/plain_json.h"
#include "client/session/manifest.h"
#include "client/session/session.h"
#include "proto/base/status.h"
#include "proto/stream/event_stream.h"
#include "proto/xplane/sample.h"

namespace planetrace {
namespace {

void RequireOfImport(bool holds) {
  if (!holds) abort();
}

void WriteInput(const std::filesystem::path& path, absl::string_view content) {
  RequireOfImport(File::Open(path, O_WRONLY | O_CREAT | O_TRUNC)->Append(content).ok());
}

void CountStack(const Event& event, ImportOutcome& outcome) {
  const Chunk& chunk = event.source->chunk;
  const Sample sample = ReadSample(chunk, *event.row).value_or(Sample{.count = 0});
  std::string stack;
  for (const StackFrame& frame : chunk.stacks.FramesOf(sample.stack)) {
    absl::StrAppend(&stack, frame.function, "|", frame.file, "|", frame.line, ";");
  }
  outcome.stacks[stack] += sample.count;
}

ImportOutcome ReadAllEvents(Session& session) {
  ImportOutcome outcome;
  for (int host = 0; host < session.host_count(); ++host) {
    EventStream stream(session, host);
    while (const Event* event = stream.Next()) {
      const bool is_sample = event->track->line.kind == LineKind::kSamples;
      (is_sample ? outcome.samples : outcome.events).push_back({event->name(), event->duration_ps});
      if (is_sample) CountStack(*event, outcome);
    }
  }
  std::sort(outcome.events.begin(), outcome.events.end());
  return outcome;
}

bool AreSameFields(const JsonFields& a, const JsonFields& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](auto& x, auto& y) {
    return x.key == y.key && x.text == y.text && x.is_number == y.is_number;
  });
}

}  // namespace

absl::StatusOr<ImportOutcome> ImportBytes(absl::string_view content) {
  return ImportFiles({std::string(content)});
}

absl::StatusOr<ImportOutcome> ImportFiles(const std::vector<std::string>& contents) {
  const TemporaryFolder folder = *TemporaryFolder::Create();
  std::vector<std::string> paths;
  for (const std::string& content : contents) {
    const std::string number = contents.size() == 1 ? "" : absl::StrCat(paths.size());
    WriteInput(paths.emplace_back(folder.path() / ("input" + number)), content);
  }
  ASSIGN_OR_RETURN(Session session, OpenInputs(paths));
  ImportOutcome outcome = ReadAllEvents(session);
  outcome.manifest = session.manifest();
  outcome.is_complete = session.Shortfalls().empty();
  uint64_t delivered = 0;
  uint64_t samples = 0;
  for (const v1::Host& host : outcome.manifest.hosts()) {
    for (const v1::Process& process : host.processes()) {
      delivered += process.events();
      samples += process.samples();
      outcome.dropped += process.dropped();
      RequireOfImport(!process.job().empty() && !process.role().empty());
    }
  }
  // The reader warns of events that it leaves out for being weeks after the rest.
  RequireOfImport(delivered == outcome.events.size() || !outcome.manifest.warnings().empty());
  for (const auto& [stack, count] : outcome.stacks) samples -= count;
  RequireOfImport(samples == 0);
  RequireOfImport(outcome.dropped == 0 || !outcome.is_complete);
  return outcome;
}

size_t ParsePlainAndGeneralJson(absl::string_view text) {
  std::vector<char> padded(text.size() + 1 + PlainJsonParser::kPaddingBytes);
  text.copy(padded.data(), text.size());
  PlainJsonParser plain;
  const size_t size = plain.Parse(padded.data());
  if (size == 0) return 0;
  JsonObjectParser general;
  const JsonParseResult result = general.Parse(padded.data());
  RequireOfImport(result.ok() && result.size == size &&
                  AreSameFields(plain.fields(), general.fields()) &&
                  AreSameFields(plain.args(), general.args()));
  return size;
}

void FuzzPlainJson(absl::string_view input) { ParsePlainAndGeneralJson(absl::StrCat("{", input)); }

std::string DatabaseFromSql(const std::string& sql) {
  sqlite3* database = nullptr;
  sqlite3_open(":memory:", &database);
  sqlite3_exec(database, ("PRAGMA page_size = 512;" + sql).c_str(), nullptr, nullptr, nullptr);
  sqlite3_int64 size = 0;
  unsigned char* const bytes = sqlite3_serialize(database, "main", &size, 0);
  std::string file(bytes, bytes + size);
  sqlite3_free(bytes);
  sqlite3_close(database);
  return file;
}

// A sound database, whose rows are the input's lines: the first letter of a table, and values with
// bars between them. That reaches the importer, where damaged pages mostly stop in SQLite.
void FuzzNsightRows(absl::string_view input) {
  static constexpr std::tuple<char, absl::string_view, size_t> kTables[] = {
      {'S', "StringIds", 2},
      {'K', "CUPTI_ACTIVITY_KIND_KERNEL", 7},
      {'R', "CUPTI_ACTIVITY_KIND_RUNTIME", 5},
      {'N', "NVTX_EVENTS", 7}};
  const auto literal = [](std::string* sql, absl::string_view value) {
    int64_t number = 0;
    *sql += value.empty()                      ? "NULL"
            : absl::SimpleAtoi(value, &number) ? absl::StrCat(number)
                                               : "x'" + absl::BytesToHexString(value) + "'";
  };
  std::string sql(kNsightTablesSql);
  for (const absl::string_view line : absl::StrSplit(input, '\n', absl::SkipEmpty())) {
    for (const auto& [letter, table, columns] : kTables) {
      if (line[0] != letter) continue;
      std::vector<absl::string_view> values = absl::StrSplit(line.substr(1), '|');
      values.resize(columns);
      absl::StrAppend(&sql, "INSERT OR IGNORE INTO ", table, " VALUES (",
                      absl::StrJoin(values, ",", literal), ");");
    }
  }
  ImportBytes(DatabaseFromSql(sql)).IgnoreError();
}

// The input is changes to a sound database: two bytes of offset and a new byte, again and again.
void FuzzDatabases(absl::string_view input) {
  static const std::string sound = DatabaseFromSql(absl::StrCat(kNsightTablesSql, R"(
      INSERT INTO StringIds VALUES (1, 'gemm'), (2, 'cudaLaunchKernel_v7000');
      INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (30, 90, 16777216, 0, 7, 1, 1);
      INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (20, 25, 16777217, 1, 2);
      INSERT INTO NVTX_EVENTS VALUES (10, 40, 16777217, 59, 'step 1', NULL, NULL);)"));
  std::string database = sound;
  for (; input.size() >= 3; input.remove_prefix(3)) {
    const size_t offset =
        size_t{static_cast<uint8_t>(input[0])} << 8 | static_cast<uint8_t>(input[1]);
    database[offset % database.size()] = input[2];
  }
  ImportBytes(database).IgnoreError();
}

void FuzzSpeedscope(absl::string_view input) {
  ImportBytes(absl::StrCat(R"({"$schema": "speedscope", )", input)).IgnoreError();
}

void FuzzFoldedStacks(absl::string_view input) {
  ImportBytes(absl::StrCat("<module> (train.py:1);main (train.py:2) 3\n", input)).IgnoreError();
}

// The first byte decides which importer a file goes to, so these two put their own in front.
void FuzzTraces(absl::string_view input) {
  const bool is_json = !input.empty() && (input[0] == '{' || input[0] == '[');
  ImportBytes(absl::StrCat(is_json ? "" : "[", input)).IgnoreError();
}

void FuzzXSpaces(absl::string_view input) {
  const bool starts_with_plane = !input.empty() && input[0] == '\n';
  ImportBytes(absl::StrCat(starts_with_plane ? "" : "\n", input)).IgnoreError();
}

// Dumps are read against each other, so the input is those of up to four ranks.
void FuzzFlightDumps(absl::string_view input) {
  const std::vector<std::string> dumps = absl::StrSplit(input, absl::MaxSplits("@@", 3));
  ImportFiles(dumps).IgnoreError();
}

// The manifest lies beside a sound stream, so that its clocks and process ids are put to use.
void FuzzManifests(absl::string_view input) {
  static const std::string stream = [] {
    const TemporaryFolder folder = *TemporaryFolder::Create();
    WriteInput(folder.path() / "trace",
               R"([{"ph":"X","name":"a","pid":1,"tid":1,"ts":1700000000000000,"dur":5}])");
    return *ReadFile(OpenInputs({folder.path() / "trace"})->stream(0).path, 1 << 20);
  }();
  const TemporaryFolder folder = *TemporaryFolder::Create();
  WriteInput(folder.path() / SessionFolder::StreamName(0), stream);
  WriteInput(folder.path() / kManifestName, input);
  // Named twice, so that it is also merged.
  absl::StatusOr<Session> session = OpenInputs({folder.path(), folder.path()});
  if (!session.ok()) return;
  ReadAllEvents(*session);
  session->Shortfalls();
  session->ImportNotes();
  const std::filesystem::path copy = folder.path() / "copy";
  RequireOfImport(!session->SaveAs(copy).ok() ||
                  Session::Open(copy)->host_count() == session->host_count());
}

}  // namespace planetrace
