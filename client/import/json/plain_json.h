// Reads the usual kind of event several times as fast as a general JSON parser does, by pointing
// into the text in place of copying it.
//
// It takes only strict JSON with no escapes and little nesting, and gives exactly what
// JsonObjectParser gives. Anything else it declines, and leaves to that parser.
#pragma once

#include <array>
#include <vector>

#include "client/import/json/json_object.h"

namespace planetrace {

class PlainJsonParser {
 public:
  // How many bytes after the NUL it may read.
  static constexpr size_t kPaddingBytes = 8;

  // `text` starts with a brace and ends in a NUL. Returns the size of the object, or 0 if it
  // declines. The fields last as long as `text`, and until the next call.
  size_t Parse(const char* text);
  JsonFields fields() const { return JsonFields({fields_.data(), field_count_}); }
  JsonFields args() const { return JsonFields({args_.data(), arg_count_}); }

 private:
  static constexpr size_t kMaxFields = 64;

  // Each of these returns where its value ends, or null to decline.
  template <bool kIsArgs>
  const char* ReadMembers(const char* at);
  const char* CopyNested(const char* at, int depth);
  const char* CopyScalar(const char* at);

  bool HasRoomFor(ptrdiff_t size) const;

  std::array<JsonField, kMaxFields> fields_;
  std::array<JsonField, kMaxFields> args_;
  size_t field_count_ = 0;
  size_t arg_count_ = 0;
  // Arrays and objects that are kept as text, without their spaces.
  std::vector<char> nested_ = std::vector<char>(1 << 16);
  char* nested_end_ = nullptr;
};

}  // namespace planetrace
