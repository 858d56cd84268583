// Growing arrays, laid out in memory as Arrow lays them out:
// https://arrow.apache.org/docs/format/Columnar.html
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"

namespace planetrace::tables {

using Buffers = std::vector<absl::string_view>;

template <typename Value>
absl::string_view BufferOf(const std::vector<Value>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)};
}

// Two buffers: a bit for each value that is not null, which is empty if none is; and the values.
template <typename Value>
class NumberArray {
 public:
  void Add(Value value) { values_.push_back(value); }
  [[gnu::always_inline]] void Add(std::optional<Value> value) {
    if (!value) nulls_.push_back(static_cast<uint32_t>(values_.size()));
    Add(value.value_or(Value()));
  }

  void ListBuffers(Buffers& buffers) {
    validity_.assign(nulls_.empty() ? 0 : (values_.size() + 7) / 8, 0xff);
    for (const uint32_t at : nulls_) validity_[at / 8] &= ~(1U << at % 8);
    buffers.push_back(BufferOf(validity_));
    buffers.push_back(BufferOf(values_));
  }
  void Clear() {
    values_.clear();
    nulls_.clear();
  }
  size_t size() const { return values_.size(); }

 private:
  std::vector<Value> values_;
  std::vector<uint32_t> nulls_;
  std::vector<uint8_t> validity_;
};

// A text's place in the dictionary of a TextArray. It is good until that array is cleared.
struct TextCode {
  int32_t index = -1;
  uint32_t size = 0;

  bool is_known() const { return index >= 0; }
};

// Four buffers: the two of the indices, then the dictionary's offsets and characters.
class TextArray {
 public:
  // What is not UTF-8 is replaced.
  TextCode CodeOf(absl::string_view text);
  // The same for its digits, but faster: most numbers come only once.
  TextCode CodeOf(int64_t number);

  void Add(TextCode code) { indices_.Add(code.index); }
  // An empty text is null.
  void Add(absl::string_view text);

  void ListBuffers(Buffers& buffers);
  void Clear();
  size_t size() const { return indices_.size(); }

 private:
  TextCode Append(absl::string_view text);

  NumberArray<int32_t> indices_;
  absl::flat_hash_map<std::string, TextCode> codes_;
  absl::flat_hash_map<int64_t, TextCode> codes_of_numbers_;
  std::vector<int32_t> offsets_ = {0};
  std::string characters_;
};

}  // namespace planetrace::tables
