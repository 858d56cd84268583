#include "client/tables/table_server.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "client/tables/table_set.h"
#include "proto/base/cores.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/text.h"

namespace planetrace::tables {
namespace {

// Python refuses any other. It changes with the meaning of a message, but not with the columns.
constexpr int64_t kTablesProtocol = 1;

using Part = std::vector<v1::Process>;

// There is always one. They are small enough that one large host keeps several cores busy.
std::vector<Part> PartsOf(const HostSession& host) {
  constexpr uint64_t kEnoughRows = 1 << 20;
  std::vector<Part> parts(1);
  uint64_t rows = 0;
  for (const v1::Process& process : host.record().processes()) {
    if (process.id() == kWholeHost) continue;
    if (rows >= kEnoughRows) {
      parts.emplace_back();
      rows = 0;
    }
    parts.back().push_back(process);
    rows += host.RowsOf(process.id());
  }
  v1::Process& whole_host = parts.back().emplace_back();
  whole_host.set_rank(kNoRank);
  whole_host.set_status(host.record().status());
  whole_host.set_reason(host.record().reason());
  return parts;
}

// Tells this session from others, without reading any stream.
int64_t FingerprintOf(const Session& session) {
  uint32_t crc = Crc32(absl::StrCat(session.manifest().start_ns()));
  for (const v1::Host& host : session.manifest().hosts()) {
    crc = Crc32(absl::StrCat(host.name(), " ", host.stream().capture_id(), " ",
                             host.stream().bytes(), " ", host.clock().offset_ns(), "\n"),
                crc);
  }
  return crc;
}

absl::Status DescribeHosts(const Session& session, const std::vector<std::string>& chosen,
                           Message& message) {
  const std::set<std::string> wanted(chosen.begin(), chosen.end());
  std::set<std::string> unknown = wanted;
  std::vector<std::string> names;
  std::vector<std::string> file_names;
  std::vector<int64_t> part_counts;
  int64_t summarized = 0;
  for (int i = 0; i < session.host_count(); ++i) {
    const std::string& name = names.emplace_back(session.host(i).name());
    file_names.push_back(SafeFileName(name));
    part_counts.push_back(0);
    if (!wanted.empty() && !wanted.contains(name)) continue;
    unknown.erase(name);
    const HostSession host(session, i);
    part_counts.back() = std::ssize(PartsOf(host));
    for (const v1::Process& process : host.record().processes()) {
      summarized += host.HasOnlySummaryOf(process.id()) ? 1 : 0;
    }
  }
  if (!unknown.empty()) {
    return absl::NotFoundError(absl::StrCat(session.name(), " has no host '", *unknown.begin(),
                                            "': --list-hosts names those that it has"));
  }
  message.Add("hosts", names);
  message.Add("file_names", file_names);
  message.Add("parts", part_counts);
  message.Add("summarized", summarized);
  return absl::OkStatus();
}

// They will be shown on a terminal.
template <typename Lines>
std::vector<std::string> PrintableLines(const Lines& lines) {
  std::vector<std::string> printable;
  printable.reserve(lines.size());
  for (const std::string& line : lines) printable.push_back(Printable(line));
  return printable;
}

absl::Status AnswerRequest(const Session& session, const std::string& request, TableSet& tables,
                           Channel& channel) {
  absl::Status changed =
      absl::FailedPreconditionError(session.name() + " has changed since it was opened");
  const std::vector<std::string> words = absl::StrSplit(request, ' ');
  int host_index = 0;
  size_t part = 0;
  if (words.size() < 2 || !absl::SimpleAtoi(words[0], &host_index) ||
      !absl::SimpleAtoi(words[1], &part) || host_index < 0 || host_index >= session.host_count()) {
    return changed;
  }
  HostSession host(session, host_index);
  const std::vector<Part> parts = PartsOf(host);
  if (part >= parts.size()) return changed;
  tables.Convert(host, parts[part], {words.begin() + 2, words.end()});
  Message end;
  end.Add("missing", PrintableLines(host.manifest().warnings()));
  channel.Send(end);
  return channel.status();
}

}  // namespace

absl::Status ServeTables(const Session& session, const std::vector<std::string>& hosts,
                         const std::string& copy, Channel& channel) {
  TableSet tables(channel);
  Message contents;
  contents.Add("protocol", kTablesProtocol);
  contents.Add("fingerprint", FingerprintOf(session));
  contents.Add("copy", copy);
  contents.Add("cores", int64_t{UsableCores()});
  RETURN_IF_ERROR(DescribeHosts(session, hosts, contents));
  contents.Add("missing", PrintableLines(session.Shortfalls()));
  std::vector<std::string> notes = session.ImportNotes();
  std::erase(notes, session.SummaryNote());  // It speaks of views. Python says it of tables.
  contents.Add("notes", PrintableLines(notes));
  for (const Table* table : tables.all()) contents.Add(table->name(), table->Schema());
  channel.Send(contents);
  while (const std::optional<std::string> request = channel.ReadLine()) {
    RETURN_IF_ERROR(AnswerRequest(session, *request, tables, channel));
  }
  return channel.status();
}

}  // namespace planetrace::tables
