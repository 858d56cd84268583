// One JSON object of a trace, flattened into its own fields and those of its "args".
#pragma once

#include <cstring>
#include <memory>
#include <optional>
#include <span>

#include "proto/xplane/chunk.h"

namespace planetrace {

inline constexpr int kMaxJsonDepth = 200;

struct JsonField {
  absl::string_view key;
  absl::string_view text;  // A number as it is written; an array or object as compact JSON.
  bool is_number = false;

  StatValue ToStat() const;
};

// "41" for "41.0", which is what becomes of an id in a tool that keeps all numbers as doubles.
absl::string_view WithoutZeroFraction(absl::string_view number);

std::optional<int64_t> ParseJsonInteger(absl::string_view text);

// Unlike ==, it becomes a few instructions where `constant` is one.
[[gnu::always_inline]] inline bool IsSameKey(absl::string_view key, absl::string_view constant) {
  return key.size() == constant.size() &&
         (constant.empty() || memcmp(key.data(), constant.data(), constant.size()) == 0);
}

// Nulls are left out.
class JsonFields {
 public:
  JsonFields() = default;
  explicit JsonFields(std::span<const JsonField> fields) : fields_(fields) {}

  // Empty if there is no such field. It is inline so that a literal key is compared as a constant.
  [[gnu::always_inline]] absl::string_view Text(absl::string_view key) const {
    for (const JsonField& field : fields_) {
      if (IsSameKey(field.key, key)) return field.text;
    }
    return {};
  }
  [[gnu::always_inline]] std::optional<int64_t> Integer(absl::string_view key) const {
    return ParseJsonInteger(Text(key));
  }

  bool empty() const { return fields_.empty(); }
  auto begin() const { return fields_.begin(); }
  auto end() const { return fields_.end(); }

 private:
  std::span<const JsonField> fields_;
};

struct JsonParseResult {
  size_t size = 0;              // Of the value, or of the text before the fault.
  const char* fault = nullptr;  // What is wrong, as a sentence.

  bool ok() const { return fault == nullptr; }
};

// Each function reads the value at the start of text that ends in a NUL, and ignores what follows
// the value. NaN, Infinity and trailing commas are accepted.
class JsonObjectParser {
 public:
  JsonObjectParser();
  ~JsonObjectParser();

  // `text` starts with a brace. After a success, the fields last until the next call.
  JsonParseResult Parse(const char* text);
  JsonFields fields() const;
  JsonFields args() const;

 private:
  class Handler;
  std::unique_ptr<Handler> handler_;
};

JsonParseResult CheckJsonValue(const char* text);

}  // namespace planetrace
