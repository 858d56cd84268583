#include "client/import/json/plain_json.h"

#include <bit>
#include <cstring>

namespace planetrace {
namespace {

constexpr int kMaxPlainDepth = 16;
// A general parser refuses a number that no double holds. One within these limits always fits.
constexpr ptrdiff_t kMaxPlainDigits = 40;
constexpr ptrdiff_t kMaxPlainExponentDigits = 2;

static_assert(std::endian::native == std::endian::little);
constexpr uint64_t kEachByte = 0x0101010101010101;

inline uint64_t EightBytesAt(const char* at) {
  uint64_t bytes = 0;
  memcpy(&bytes, at, sizeof bytes);
  return bytes;
}

// The lowest set bit is in the first byte that is below `limit`.
inline uint64_t BytesBelow(uint64_t bytes, uint8_t limit) {
  return (bytes - kEachByte * limit) & ~bytes & (kEachByte * 0x80);
}

inline const char* AfterSpaces(const char* at) {
  if (*at != ' ') return at;
  while (true) {
    const uint64_t others = EightBytesAt(at) ^ (kEachByte * ' ');
    if (others != 0) return at + std::countr_zero(others) / 8;
    at += sizeof others;
  }
}

inline const char* AfterDigits(const char* at) {
  while (*at >= '0' && *at <= '9') ++at;
  return at;
}

// `at` is the opening quote.
inline const char* AfterString(const char* at) {
  for (++at;; at += sizeof(uint64_t)) {
    const uint64_t bytes = EightBytesAt(at);
    const uint64_t stops = BytesBelow(bytes ^ (kEachByte * '"'), 1) |
                           BytesBelow(bytes ^ (kEachByte * '\\'), 1) | BytesBelow(bytes, ' ');
    if (stops == 0) continue;
    at += std::countr_zero(stops) / 8;
    return *at == '"' ? at + 1 : nullptr;
  }
}

inline const char* AfterNumber(const char* at) {
  const char* const whole = *at == '-' ? at + 1 : at;
  at = *whole == '0' ? whole + 1 : AfterDigits(whole);
  if (at == whole) return nullptr;
  if (*at == '.') {
    const char* const fraction = at + 1;
    at = AfterDigits(fraction);
    if (at == fraction) return nullptr;
  }
  if (at - whole > kMaxPlainDigits) return nullptr;
  if (*at != 'e' && *at != 'E') return at;
  const char* const exponent = at[1] == '-' || at[1] == '+' ? at + 2 : at + 1;
  at = AfterDigits(exponent);
  return at == exponent || at - exponent > kMaxPlainExponentDigits ? nullptr : at;
}

const char* AfterWord(const char* at) {
  for (const absl::string_view word : {"true", "false", "null"}) {
    if (strncmp(at, word.data(), word.size()) == 0) return at + word.size();
  }
  return nullptr;
}

inline absl::string_view TextBetween(const char* begin, const char* end) {
  return {begin, static_cast<size_t>(end - begin)};
}

}  // namespace

inline bool PlainJsonParser::HasRoomFor(ptrdiff_t size) const {
  // For all the punctuation that can come before the next check.
  constexpr ptrdiff_t kSlack = 4 * ptrdiff_t{kMaxPlainDepth};
  return size + kSlack <= nested_.data() + nested_.size() - nested_end_;
}

inline const char* PlainJsonParser::CopyScalar(const char* at) {
  const char* const end = *at == '"'   ? AfterString(at)
                          : *at <= '9' ? AfterNumber(at)
                                       : AfterWord(at);
  if (end == nullptr || !HasRoomFor(end - at)) return nullptr;
  // Most are short, and a copy of a fixed size needs no call.
  if (end - at <= 8) {
    memcpy(nested_end_, at, 8);
  } else {
    memcpy(nested_end_, at, end - at);
  }
  nested_end_ += end - at;
  return end;
}

const char* PlainJsonParser::CopyNested(const char* at, int depth) {
  if (depth > kMaxPlainDepth || !HasRoomFor(1)) return nullptr;
  const bool is_object = *at == '{';
  const char close = is_object ? '}' : ']';
  *nested_end_++ = *at;
  at = AfterSpaces(at + 1);
  for (bool has_more = *at != close; has_more;) {
    if (is_object) {
      at = *at == '"' ? CopyScalar(at) : nullptr;
      if (at == nullptr || *at != ':') return nullptr;
      *nested_end_++ = ':';
      at = AfterSpaces(at + 1);
    }
    at = *at == '[' || *at == '{' ? CopyNested(at, depth + 1) : CopyScalar(at);
    if (at == nullptr) return nullptr;
    at = AfterSpaces(at);
    has_more = *at == ',';
    if (!has_more) break;
    *nested_end_++ = ',';
    at = AfterSpaces(at + 1);
  }
  if (*at != close) return nullptr;
  *nested_end_++ = close;
  return at + 1;
}

template <bool kIsArgs>
const char* PlainJsonParser::ReadMembers(const char* at) {
  JsonField* const fields = kIsArgs ? args_.data() : fields_.data();
  size_t& count = kIsArgs ? arg_count_ : field_count_;
  at = AfterSpaces(at + 1);
  if (*at == '}') return at + 1;
  while (true) {
    const char* const colon = *at == '"' ? AfterString(at) : nullptr;
    if (colon == nullptr || *colon != ':' || count == kMaxFields) return nullptr;
    const absl::string_view key = TextBetween(at + 1, colon - 1);
    const char* const value = AfterSpaces(colon + 1);
    if (*value == '"') {
      if (at = AfterString(value); at == nullptr) return nullptr;
      fields[count++] = {key, TextBetween(value + 1, at - 1), false};
    } else if (*value <= '9') {
      if (at = AfterNumber(value); at == nullptr) return nullptr;
      fields[count++] = {key, TextBetween(value, at), true};
    } else if (!kIsArgs && *value == '{' && key == "args") {
      if (at = ReadMembers<true>(value); at == nullptr) return nullptr;
    } else if (*value == '[' || *value == '{') {
      const char* const copy = nested_end_;
      if (at = CopyNested(value, 1); at == nullptr) return nullptr;
      fields[count++] = {key, TextBetween(copy, nested_end_), false};
    } else {
      if (at = AfterWord(value); at == nullptr) return nullptr;
      if (*value != 'n') fields[count++] = {key, TextBetween(value, at), false};
    }
    at = AfterSpaces(at);
    if (*at != ',') return *at == '}' ? at + 1 : nullptr;
    at = AfterSpaces(at + 1);
  }
}

size_t PlainJsonParser::Parse(const char* text) {
  field_count_ = arg_count_ = 0;
  nested_end_ = nested_.data();
  const char* const end = ReadMembers<false>(text);
  return end == nullptr ? 0 : end - text;
}

}  // namespace planetrace
