#include "client/tables/table.h"

#include "absl/strings/str_cat.h"

namespace planetrace::tables {

std::vector<std::string> Table::Schema() const {
  std::vector<std::string> schema;
  schema.reserve(columns_.size());
  for (const Column* column : columns_) schema.push_back(column->description_);
  return schema;
}

void Table::Flush() {
  if (rows_ == 0) return;
  Buffers buffers;
  for (Column* column : columns_) column->ListBuffers(buffers);
  Message message;
  message.Add("table", name_);
  channel_.Send(message, buffers);
  for (Column* column : columns_) column->Clear();
  rows_ = 0;
  text_bytes_ = 0;
  ForgetCodes();
}

Column::Column(Table& table, const char* name, const char* layout, const char* type, Nulls nulls)
    : table_(table),
      description_(
          absl::StrCat(name, " ", layout, " ", type, nulls == Nulls::kNone ? " required" : "")) {
  table.columns_.push_back(this);
}

void TextListColumn::ListBuffers(Buffers& buffers) {
  buffers.push_back(BufferOf(offsets_));
  items_.ListBuffers(buffers);
}

void TextListColumn::Clear() {
  offsets_.resize(1);
  items_.Clear();
}

}  // namespace planetrace::tables
