#include "client/tables/arrays.h"

#include <charconv>

#include "absl/strings/str_cat.h"
#include "proto/base/text.h"

namespace planetrace::tables {

// A dictionary must hold each text only once, also one that is a number's digits, or that becomes
// the same as another when it is made valid.
TextCode TextArray::CodeOf(absl::string_view text) {
  if (const auto found = codes_.find(text); found != codes_.end()) return found->second;
  int64_t number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec == std::errc() &&
      absl::AlphaNum(number).Piece() == text) {
    return CodeOf(number);
  }
  const auto [entry, is_new] = codes_.try_emplace(ValidUtf8(text));
  if (is_new) entry->second = Append(entry->first);
  return entry->second;
}

TextCode TextArray::CodeOf(int64_t number) {
  const auto [entry, is_new] = codes_of_numbers_.try_emplace(number);
  if (is_new) entry->second = Append(absl::AlphaNum(number).Piece());
  return entry->second;
}

TextCode TextArray::Append(absl::string_view text) {
  // Most are a few digits that were just written, and memcpy's wide load would wait for those.
  if (text.size() <= 16) {
    for (const char character : text) characters_.push_back(character);
  } else {
    characters_.append(text.data(), text.size());
  }
  offsets_.push_back(static_cast<int32_t>(characters_.size()));
  return {static_cast<int32_t>(offsets_.size() - 2), static_cast<uint32_t>(text.size())};
}

void TextArray::Add(absl::string_view text) {
  indices_.Add(text.empty() ? std::nullopt : std::optional(CodeOf(text).index));
}

void TextArray::ListBuffers(Buffers& buffers) {
  indices_.ListBuffers(buffers);
  buffers.push_back(BufferOf(offsets_));
  buffers.emplace_back(characters_);
}

void TextArray::Clear() {
  indices_.Clear();
  codes_.clear();
  const size_t numbers = codes_of_numbers_.size();
  codes_of_numbers_.clear();
  codes_of_numbers_.reserve(numbers);  // The next batch is likely to have as many.
  offsets_.resize(1);
  characters_.clear();
}

}  // namespace planetrace::tables
