#pragma once

#include <charconv>
#include <cstring>
#include <string>

#include "client/export/output_file.h"
#include "proto/xplane/chunk.h"

namespace planetrace {

// With its quotes.
std::string JsonString(absl::string_view text);
// Whether the text can stand between quotes as it is.
bool IsPlainInJson(absl::string_view text);

// Puts JSON text straight into a file's buffer. It knows nothing of objects and commas, which is
// what makes it several times as fast as a JSON library. Nothing else may write while it lives.
class JsonText {
 public:
  explicit JsonText(OutputFile& output)
      : output_(output), at_(output.Reserve(kRoomBytes)), end_(at_ + kRoomBytes) {}
  JsonText(const JsonText&) = delete;
  JsonText& operator=(const JsonText&) = delete;
  ~JsonText() { output_.Advance(at_); }

  [[gnu::always_inline]] JsonText& Raw(absl::string_view text) {
    Need(text.size());
    std::memcpy(at_, text.data(), text.size());
    at_ += text.size();
    return *this;
  }

  [[gnu::always_inline]] JsonText& String(absl::string_view text, bool is_plain) {
    if (!is_plain) return Escaped(text);
    Need(text.size() + 2);
    char* const at = at_;
    at_ += text.size() + 2;
    at[0] = at[text.size() + 1] = '"';
    text.copy(at + 1, text.size());
    return *this;
  }
  JsonText& String(absl::string_view text) { return String(text, IsPlainInJson(text)); }

  JsonText& Uint(uint64_t value) {
    Need(kNumberBytes);
    // Numbers of 32 bits divide faster.
    at_ = value <= UINT32_MAX
              ? std::to_chars(at_, at_ + kNumberBytes, static_cast<uint32_t>(value)).ptr
              : std::to_chars(at_, at_ + kNumberBytes, value).ptr;
    return *this;
  }
  JsonText& Int(int64_t value) {
    return value < 0 ? Raw("-").Uint(0 - static_cast<uint64_t>(value)) : Uint(value);
  }

  // In microseconds, with every digit.
  JsonText& Time(int64_t time_ps);
  JsonText& Value(const StatValue& value);

 private:
  static constexpr size_t kRoomBytes = 4096;
  static constexpr size_t kNumberBytes = 24;

  [[gnu::always_inline]] void Need(size_t size) {
    if (static_cast<size_t>(end_ - at_) < size) [[unlikely]]
      Grow(size);
  }
  void Grow(size_t size);
  JsonText& Escaped(absl::string_view text);

  OutputFile& output_;
  char* at_;
  char* end_;
};

}  // namespace planetrace
