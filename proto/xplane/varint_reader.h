#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "absl/strings/string_view.h"

namespace planetrace {

// Reads the numbers of a packed protobuf field, eight bytes at a time. It checks no bounds: ask
// Holds first, and leave kPadding readable bytes after the field.
//
// A varint has seven bits in each byte, the lowest first. Only its last byte lacks the top bit.
class VarintReader {
 public:
  static constexpr size_t kPadding = 8;

  // Whether the field is exactly that many whole numbers.
  static bool Holds(absl::string_view field, size_t count) {
    size_t found = 0;
    size_t at = 0;
    for (; at + 8 <= field.size(); at += 8) found += CountEnds(WordAt(field.data() + at));
    for (; at < field.size(); ++at) found += IsEnd(field[at]) ? 1 : 0;
    return found == count && (field.empty() || IsEnd(field.back()));
  }

  explicit VarintReader(absl::string_view field) : at_(field.data()) {}

  // It does not branch on the length, which in a column of times cannot be predicted.
  [[gnu::always_inline]] uint64_t Next() {
    uint64_t word = WordAt(at_);
    const uint64_t ends = ~word & kTopBits;
    if (ends == 0) [[unlikely]] {
      return NextByBytes();
    }
    at_ += std::countr_zero(ends) / 8 + 1;
    word &= ends ^ (ends - 1);
    // Closes the gaps between the groups of 7 bits, then of 14, then of 28.
    word = (word & 0x007f007f007f007f) | (word & 0x7f007f007f007f00) >> 1;
    word = (word & 0x00003fff00003fff) | (word & 0x3fff00003fff0000) >> 2;
    return (word & 0x000000000fffffff) | (word & 0x0fffffff00000000) >> 4;
  }

  // The same, and faster where most numbers are below 128.
  [[gnu::always_inline]] uint64_t NextSmall() {
    if (IsEnd(*at_)) [[likely]] {
      return static_cast<uint8_t>(*at_++);
    }
    return Next();
  }

  void Skip(size_t count) {
    for (; count >= 8; at_ += 8) count -= CountEnds(WordAt(at_));
    for (; count > 0; ++at_) count -= IsEnd(*at_) ? 1 : 0;
  }

 private:
  static_assert(std::endian::native == std::endian::little);
  static constexpr uint64_t kLowBits = 0x0101010101010101;
  static constexpr uint64_t kTopBits = kLowBits << 7;

  static bool IsEnd(char byte) { return (byte & 0x80) == 0; }
  static uint64_t WordAt(const char* at) {
    uint64_t word = 0;
    memcpy(&word, at, sizeof word);
    return word;
  }
  // The product adds up all bytes in the highest one.
  static size_t CountEnds(uint64_t word) { return (~word >> 7 & kLowBits) * kLowBits >> 56; }

  [[gnu::always_inline]] uint64_t NextByBytes() {
    uint64_t number = 0;
    for (size_t shift = 0;; shift += 7) {
      const char byte = *at_++;
      if (shift < 64) number |= static_cast<uint64_t>(byte & 0x7f) << shift;
      if (IsEnd(byte)) return number;
    }
  }

  const char* at_;
};

}  // namespace planetrace
