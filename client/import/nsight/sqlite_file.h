// A database that somebody else wrote. Only its plain tables are read: none of its views, triggers
// or computed columns runs, and nothing is written to it or beside it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "client/import/input_file.h"

struct sqlite3;
struct sqlite3_stmt;

namespace planetrace {

// A column that the table lacks reads as null, and so does a value of another type.
class SqliteRow {
 public:
  SqliteRow(sqlite3_stmt* statement, const std::vector<absl::string_view>& columns)
      : statement_(statement), columns_(columns) {}

  std::optional<int64_t> Integer(absl::string_view column) const;
  // Text or bytes, which last as long as the row. Empty for null.
  absl::string_view Text(absl::string_view column) const;

 private:
  int IndexOf(absl::string_view column) const;

  sqlite3_stmt* statement_;
  const std::vector<absl::string_view>& columns_;
};

class SqliteFile {
 public:
  struct Query {
    absl::string_view table;
    std::vector<absl::string_view> columns;
    // These hold an `id` of the table of strings, and read as its `value`.
    std::vector<absl::string_view> string_columns;
  };

  static absl::StatusOr<SqliteFile> Open(InputFile& input, std::string table_of_strings);

  const std::vector<std::string>& tables() const { return tables_; }
  bool HasTable(absl::string_view table) const;
  absl::flat_hash_set<std::string> ColumnsOf(absl::string_view table);
  bool HasRows(absl::string_view table);

  // A missing table has no rows, and a damaged one those before the damage. Fails only if `take`
  // does.
  absl::Status Read(const Query& query, absl::FunctionRef<absl::Status(const SqliteRow&)> take);
  void Visit(const Query& query, absl::FunctionRef<void(const SqliteRow&)> visit);

  // The first that Read has met, like "PATH is damaged in its table T". Empty if none.
  const std::string& damage() const { return damage_; }
  uint64_t size() const { return size_; }

 private:
  SqliteFile() = default;

  // Returns SQLite's code, which is SQLITE_DONE unless it failed. `take` says whether to go on.
  int Run(const std::string& sql, absl::FunctionRef<bool(sqlite3_stmt*)> take);

  std::filesystem::path path_;
  std::optional<TemporaryFolder> unpacked_;
  std::shared_ptr<sqlite3> database_;
  std::string table_of_strings_;
  std::vector<std::string> tables_;
  std::string damage_;
  uint64_t size_ = 0;
};

}  // namespace planetrace
