#include "client/import/nsight/sqlite_file.h"

#include <fcntl.h>
#include <sqlite3.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "proto/base/status.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

constexpr uint64_t kMaxUnpackedDatabaseBytes = uint64_t{64} << 30;
constexpr int kMaxSqliteValueBytes = 32 << 20;
constexpr size_t kMaxSqliteTables = 4096;

std::string QuotedName(absl::string_view name) {
  return absl::StrCat("\"", absl::StrReplaceAll(name, {{"\"", "\"\""}}), "\"");
}

// An immutable database is not locked, and its journal is neither read nor made.
std::string ImmutableUri(const std::filesystem::path& path) {
  std::string uri = "file:";
  for (const char c : path.string()) {
    uri += absl::ascii_isalnum(c) ? std::string(1, c)
                                  : absl::StrFormat("%%%02x", static_cast<unsigned char>(c));
  }
  return uri + "?immutable=1";
}

absl::string_view TextOfColumn(sqlite3_stmt* statement, int index) {
  const int type = sqlite3_column_type(statement, index);
  if (type != SQLITE_TEXT && type != SQLITE_BLOB) return {};
  const void* data = type == SQLITE_TEXT ? sqlite3_column_text(statement, index)
                                         : sqlite3_column_blob(statement, index);
  return {static_cast<const char*>(data),
          static_cast<size_t>(sqlite3_column_bytes(statement, index))};
}

// SQLite would call a cut file only "malformed". The header has the size of a page and their count,
// which holds if two copies of a counter agree.
absl::Status CheckDatabaseSize(const File& file, const std::string& name) {
  constexpr uint64_t kHeaderBytes = 100;
  const std::string start = absl::StrCat(name, " is an SQLite database that is cut short after ",
                                         Plural(file.size(), "byte"));
  if (file.size() < kHeaderBytes) return absl::DataLossError(start);
  ASSIGN_OR_RETURN(const std::string header, file.ReadAt(0, kHeaderBytes));
  const auto number = [&](size_t at, size_t size) {
    uint64_t value = 0;
    for (const char byte : header.substr(at, size)) value = value << 8 | static_cast<uint8_t>(byte);
    return value;
  };
  const uint64_t whole = (number(16, 2) == 1 ? 65536 : number(16, 2)) * number(28, 4);
  if (number(24, 4) != number(92, 4) || file.size() >= whole) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat(start, " of ", FormatCount(whole), ": copy or export it again"));
}

}  // namespace

int SqliteRow::IndexOf(absl::string_view column) const {
  return static_cast<int>(std::find(columns_.begin(), columns_.end(), column) - columns_.begin());
}

std::optional<int64_t> SqliteRow::Integer(absl::string_view column) const {
  const int index = IndexOf(column);
  if (sqlite3_column_type(statement_, index) != SQLITE_INTEGER) return std::nullopt;
  return sqlite3_column_int64(statement_, index);
}

absl::string_view SqliteRow::Text(absl::string_view column) const {
  return TextOfColumn(statement_, IndexOf(column));
}

absl::StatusOr<SqliteFile> SqliteFile::Open(InputFile& input, std::string table_of_strings) {
  SqliteFile file;
  file.path_ = input.path();
  file.table_of_strings_ = std::move(table_of_strings);
  std::filesystem::path plain_path = input.path();
  if (!input.IsPlainFile()) {
    ASSIGN_OR_RETURN(file.unpacked_, TemporaryFolder::Create());
    plain_path = file.unpacked_->path() / "unpacked";
    ASSIGN_OR_RETURN(File copy, File::Open(plain_path, O_WRONLY | O_CREAT, 0600));
    RETURN_IF_ERROR(input.UnpackInto(copy, kMaxUnpackedDatabaseBytes));
    RETURN_IF_ERROR(input.damage());
  }
  ASSIGN_OR_RETURN(const File plain, File::Open(plain_path, O_RDONLY));
  RETURN_IF_ERROR(CheckDatabaseSize(plain, input.path()));
  file.size_ = plain.size();

  sqlite3* database = nullptr;
  int code = sqlite3_open_v2(ImmutableUri(plain_path).c_str(), &database,
                             SQLITE_OPEN_READONLY | SQLITE_OPEN_URI | SQLITE_OPEN_NOMUTEX, nullptr);
  file.database_.reset(database, &sqlite3_close);
  if (code != SQLITE_OK) {
    return absl::UnavailableError(
        absl::StrCat("cannot open ", input.path().string(), ": ", sqlite3_errstr(code)));
  }
  sqlite3_db_config(database, SQLITE_DBCONFIG_DEFENSIVE, 1, nullptr);
  for (const int option : {SQLITE_DBCONFIG_TRUSTED_SCHEMA, SQLITE_DBCONFIG_ENABLE_VIEW,
                           SQLITE_DBCONFIG_ENABLE_TRIGGER, SQLITE_DBCONFIG_DQS_DML}) {
    sqlite3_db_config(database, option, 0, nullptr);
  }
  sqlite3_drop_modules(database, nullptr);
  sqlite3_limit(database, SQLITE_LIMIT_LENGTH, kMaxSqliteValueBytes);
  sqlite3_exec(database, "PRAGMA cell_size_check = ON", nullptr, nullptr, nullptr);
  // A virtual table has no page of its own.
  code = file.Run("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0",
                  [&](sqlite3_stmt* row) {
                    file.tables_.emplace_back(TextOfColumn(row, 0));
                    return file.tables_.size() < kMaxSqliteTables;
                  });
  if (code == SQLITE_DONE) return file;
  return absl::DataLossError(absl::StrCat(
      input.path().string(), " is an SQLite database that is damaged: ", sqlite3_errstr(code)));
}

int SqliteFile::Run(const std::string& sql, absl::FunctionRef<bool(sqlite3_stmt*)> take) {
  // Damaged pages can lead to each other without end, so a query gets work in proportion to the
  // file. A sound one takes under ten instructions for each byte.
  constexpr int kInstructionsPerTick = 4096;
  int64_t ticks_left = static_cast<int64_t>(size_ / 64);
  const auto tick = +[](void* left) { return --*static_cast<int64_t*>(left) < 0 ? 1 : 0; };
  sqlite3_progress_handler(database_.get(), kInstructionsPerTick, tick, &ticks_left);
  sqlite3_stmt* statement = nullptr;
  int code = sqlite3_prepare_v2(database_.get(), sql.c_str(), -1, &statement, nullptr);
  while (code == SQLITE_OK || code == SQLITE_ROW) {
    code = sqlite3_step(statement);
    if (code == SQLITE_ROW && !take(statement)) code = SQLITE_DONE;
  }
  sqlite3_finalize(statement);
  sqlite3_progress_handler(database_.get(), 0, nullptr, nullptr);
  return code == SQLITE_INTERRUPT ? SQLITE_CORRUPT : code;
}

bool SqliteFile::HasTable(absl::string_view table) const {
  return std::any_of(tables_.begin(), tables_.end(),
                     [&](const std::string& name) { return absl::EqualsIgnoreCase(name, table); });
}

// This pragma leaves out computed columns.
absl::flat_hash_set<std::string> SqliteFile::ColumnsOf(absl::string_view table) {
  absl::flat_hash_set<std::string> columns;
  if (!HasTable(table)) return columns;
  Run(absl::StrCat("PRAGMA table_info(", QuotedName(table), ")"), [&](sqlite3_stmt* row) {
    columns.emplace(TextOfColumn(row, 1));
    return true;
  });
  return columns;
}

bool SqliteFile::HasRows(absl::string_view table) {
  bool has_rows = false;
  Run(absl::StrCat("SELECT 1 FROM ", QuotedName(table), " LIMIT 1"),
      [&](sqlite3_stmt* /*row*/) { return has_rows = true; });
  return has_rows;
}

absl::Status SqliteFile::Read(const Query& query,
                              absl::FunctionRef<absl::Status(const SqliteRow&)> take) {
  if (!HasTable(query.table)) return absl::OkStatus();
  const absl::flat_hash_set<std::string> present = ColumnsOf(query.table);
  const absl::flat_hash_set<std::string> of_strings = ColumnsOf(table_of_strings_);
  std::vector<absl::string_view> names = query.columns;
  std::vector<std::string> values;
  values.reserve(query.columns.size() + query.string_columns.size());
  for (const absl::string_view column : query.columns) {
    values.push_back(present.contains(column) ? "t." + QuotedName(column) : "NULL");
  }
  std::string joins;
  for (const absl::string_view column : query.string_columns) {
    const std::string alias = absl::StrCat("s", names.size());
    const bool is_known =
        present.contains(column) && of_strings.contains("id") && of_strings.contains("value");
    names.push_back(column);
    values.push_back(is_known ? alias + ".value" : "NULL");
    if (!is_known) continue;
    absl::StrAppend(&joins, " LEFT JOIN ", QuotedName(table_of_strings_), " ", alias, " ON ", alias,
                    ".id = t.", QuotedName(column));
  }
  absl::Status status;
  // The last value is what a column reads as that the query does not name.
  const int code = Run(absl::StrCat("SELECT ", absl::StrJoin(values, ", "), ", NULL FROM ",
                                    QuotedName(query.table), " t", joins),
                       [&](sqlite3_stmt* row) {
                         status = take(SqliteRow(row, names));
                         return status.ok();
                       });
  if (code != SQLITE_DONE && damage_.empty()) {
    damage_ = absl::StrCat(path_.string(), " is damaged in its table ", query.table, " (",
                           sqlite3_errstr(code), ")");
  }
  return status;
}

void SqliteFile::Visit(const Query& query, absl::FunctionRef<void(const SqliteRow&)> visit) {
  Read(query, [&](const SqliteRow& row) {
    visit(row);
    return absl::OkStatus();
  }).IgnoreError();
}

}  // namespace planetrace
