// A table is a class whose members are its columns, so their order and names are its schema:
//
//   class Pets : public Table {
//     using Table::Table;
//     RunColumn<std::string> owner_{*this, "owner"};
//     NumberColumn<int64_t> legs_{*this, "legs"};
//   };
//
//   owner_.Set("Ann");
//   legs_.Add(4);
//   EndRow();
//
// Rows are sent in batches of bounded size, as soon as one is full.
#pragma once

#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "client/tables/arrays.h"
#include "client/tables/channel.h"

namespace planetrace::tables {

class Column;

// Parquet's writer is faster with a column that is declared to have no null.
enum class Nulls { kSome, kNone };

class Table {
 public:
  Table(const char* name, Channel& channel) : name_(name), channel_(channel) {}
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;
  virtual ~Table() = default;

  const char* name() const { return name_; }
  // "NAME LAYOUT TYPE" for each column, and then " required" if it has no null.
  std::vector<std::string> Schema() const;

  // Sends the rows so far, if there are any.
  void Flush();

 protected:
  // Every column but a RunColumn must have been given a value.
  void EndRow() {
    text_bytes_ += run_text_bytes_;
    if (++rows_ == kMaxRows || text_bytes_ > kMaxTextBytes) Flush();
  }
  // For a table that remembers TextCodes, which are no good after a batch.
  virtual void ForgetCodes() {}

 private:
  friend class Column;

  // A batch becomes a row group in Parquet.
  static constexpr int32_t kMaxRows = 1 << 17;
  static constexpr int64_t kMaxTextBytes = 32 << 20;

  const char* name_;
  Channel& channel_;
  std::vector<Column*> columns_;
  int32_t rows_ = 0;
  int64_t text_bytes_ = 0;      // What the batch's texts take once each row has its own copy.
  int64_t run_text_bytes_ = 0;  // What each row adds to that through the RunColumns.
};

class Column {
 public:
  Column(const Column&) = delete;
  Column& operator=(const Column&) = delete;
  virtual ~Column() = default;

 protected:
  Column(Table& table, const char* name, const char* layout, const char* type,
         Nulls nulls = Nulls::kSome);

  int32_t row() const { return table_.rows_; }
  void CountText(size_t bytes) {
    table_.text_bytes_ += static_cast<int64_t>(bytes + sizeof(int32_t));
  }
  void CountTextOfEachRow(int64_t more_bytes) { table_.run_text_bytes_ += more_bytes; }

 private:
  friend class Table;

  // The buffers must last until Clear.
  virtual void ListBuffers(Buffers& buffers) = 0;
  virtual void Clear() = 0;

  Table& table_;
  std::string description_;
};

using Flag = uint8_t;  // A vector of bool has no buffer.

template <typename Value>
constexpr const char* TypeName() {
  if (std::is_same_v<Value, Flag>) return "bool";
  if (std::is_same_v<Value, int32_t>) return "int32";
  if (std::is_same_v<Value, int64_t>) return "int64";
  return std::is_same_v<Value, double> ? "float64" : "string";
}

template <typename Value>
class NumberColumn : public Column {
 public:
  NumberColumn(Table& table, const char* name) : Column(table, name, "plain", TypeName<Value>()) {}

  void Add(Value value) { values_.Add(value); }
  [[gnu::always_inline]] void Add(std::optional<Value> value) { values_.Add(value); }

 private:
  void ListBuffers(Buffers& buffers) override { values_.ListBuffers(buffers); }
  void Clear() override { values_.Clear(); }

  NumberArray<Value> values_;
};

class TextColumn : public Column {
 public:
  TextColumn(Table& table, const char* name, Nulls nulls = Nulls::kSome)
      : Column(table, name, "plain", "string", nulls) {}

  TextCode CodeOf(absl::string_view text) { return texts_.CodeOf(text); }
  void Add(TextCode code) {
    texts_.Add(code);
    CountText(code.size);
  }
  // An empty text is null.
  void Add(absl::string_view text) {
    texts_.Add(text);
    CountText(text.size());
  }

 private:
  void ListBuffers(Buffers& buffers) override { texts_.ListBuffers(buffers); }
  void Clear() override { texts_.Clear(); }

  TextArray texts_;
};

// A column whose value stays for many rows, and costs nothing for each. Its buffers are the row at
// which each run ends, and then an array with a value for each run. An empty text is null.
template <typename Value>
class RunColumn : public Column {
  static constexpr bool kIsText = std::is_same_v<Value, std::string>;
  using Current = std::conditional_t<kIsText, std::string, std::optional<Value>>;

 public:
  RunColumn(Table& table, const char* name, Nulls nulls = Nulls::kSome)
      : Column(table, name, "runs", TypeName<Value>(), nulls) {}

  // From this row on.
  void Set(const Current& value) {
    if (value == current_) return;
    EndRun();
    if constexpr (kIsText) CountTextOfEachRow(std::ssize(value) - std::ssize(current_));
    current_ = value;
  }

 private:
  void EndRun() {
    if (row() == (ends_.empty() ? 0 : ends_.back())) return;
    ends_.push_back(row());
    values_.Add(current_);
  }
  void ListBuffers(Buffers& buffers) override {
    EndRun();
    buffers.push_back(BufferOf(ends_));
    values_.ListBuffers(buffers);
  }
  void Clear() override {
    ends_.clear();
    values_.Clear();
  }

  Current current_;
  std::vector<int32_t> ends_;
  std::conditional_t<kIsText, TextArray, NumberArray<Value>> values_;
};

// Its buffers are where each list begins, and then the items.
class TextListColumn : public Column {
 public:
  TextListColumn(Table& table, const char* name) : Column(table, name, "list", "string") {}

  TextCode CodeOf(absl::string_view text) { return items_.CodeOf(text); }
  void AddItem(TextCode item) {
    items_.Add(item);
    CountText(item.size);
  }
  void EndList() { offsets_.push_back(static_cast<int32_t>(items_.size())); }

 private:
  void ListBuffers(Buffers& buffers) override;
  void Clear() override;

  std::vector<int32_t> offsets_ = {0};
  TextArray items_;
};

}  // namespace planetrace::tables
