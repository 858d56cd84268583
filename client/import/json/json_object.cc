#include "client/import/json/json_object.h"

#include <rapidjson/error/en.h>
#include <rapidjson/reader.h>
#include <rapidjson/stringbuffer.h>
#include <rapidjson/writer.h>

#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "proto/xplane/annotation.h"

namespace planetrace {
namespace {

// A handler ends a parse only when the nesting is too deep, which would overflow the stack.
template <typename Handler>
JsonParseResult RunJsonReader(rapidjson::Reader& reader, const char* text, Handler& handler) {
  // As doubles, microseconds since 1970 would lose their nanoseconds.
  constexpr unsigned kFlags = rapidjson::kParseNumbersAsStringsFlag |
                              rapidjson::kParseNanAndInfFlag | rapidjson::kParseTrailingCommasFlag |
                              rapidjson::kParseStopWhenDoneFlag;
  rapidjson::StringStream stream(text);
  const rapidjson::ParseResult result = reader.Parse<kFlags>(stream, handler);
  if (!result.IsError()) return {stream.Tell()};
  static_assert(kMaxJsonDepth == 200);
  return {stream.Tell(), result.Code() == rapidjson::kParseErrorTermination
                             ? "It is nested past the limit of 200."
                             : rapidjson::GetParseError_En(result.Code())};
}

// The quick way for nearly all of a trace's numbers: digits alone, too few to overflow.
bool ParseDigits(absl::string_view text, int64_t& value) {
  if (text.empty() || text.size() > 18) return false;
  int64_t sum = 0;
  for (const char digit : text) {
    if (digit < '0' || digit > '9') return false;
    sum = sum * 10 + (digit - '0');
  }
  value = sum;
  return true;
}

class DepthLimiter : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, DepthLimiter> {
 public:
  bool StartObject() { return StartArray(); }
  bool EndObject(rapidjson::SizeType count) { return EndArray(count); }
  bool StartArray() { return ++depth_ <= kMaxJsonDepth; }
  bool EndArray(rapidjson::SizeType /*count*/) { return depth_-- > 0; }

 private:
  int depth_ = 2;  // The value may be an argument, which lies inside two objects.
};

}  // namespace

class JsonObjectParser::Handler : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, Handler> {
 public:
  JsonParseResult Parse(const char* text) {
    depth_ = nested_depth_ = 0;
    stored_.clear();
    texts_.clear();
    fields_.clear();
    args_.clear();
    const JsonParseResult result = RunJsonReader(reader_, text, *this);
    if (!result.ok()) return result;
    for (const StoredField& field : stored_) {
      (field.is_arg ? args_ : fields_)
          .push_back({View(field.key), View(field.text), field.is_number});
    }
    return result;
  }
  JsonFields fields() const { return JsonFields(fields_); }
  JsonFields args() const { return JsonFields(args_); }

  bool Null() { return nested_depth_ == 0 || nested_writer_.Null(); }
  bool Bool(bool value) {
    return nested_depth_ > 0 ? nested_writer_.Bool(value) : Value(value ? "true" : "false", false);
  }
  // What RapidJSON calls for NaN and Infinity.
  bool Double(double value) {
    const std::string text = absl::StrCat(value);
    return RawNumber(text.data(), text.size(), true);
  }
  bool RawNumber(const char* text, size_t size, bool /*copy*/) {
    return nested_depth_ > 0 ? nested_writer_.RawValue(text, size, rapidjson::kNumberType)
                             : Value({text, size}, true);
  }
  bool String(const char* text, rapidjson::SizeType size, bool /*copy*/) {
    return nested_depth_ > 0 ? nested_writer_.String(text, size) : Value({text, size}, false);
  }
  bool Key(const char* text, rapidjson::SizeType size, bool /*copy*/) {
    if (nested_depth_ > 0) return nested_writer_.Key(text, size);
    key_ = Store({text, size});
    return true;
  }
  bool StartObject() { return Open(true); }
  bool StartArray() { return Open(false); }
  bool EndObject(rapidjson::SizeType /*count*/) { return Close(true); }
  bool EndArray(rapidjson::SizeType /*count*/) { return Close(false); }

 private:
  struct Slice {
    size_t at = 0;
    size_t size = 0;
  };
  struct StoredField {
    Slice key;
    Slice text;
    bool is_number = false;
    bool is_arg = false;
  };

  Slice Store(absl::string_view text) {
    texts_.append(text.data(), text.size());
    return {texts_.size() - text.size(), text.size()};
  }
  absl::string_view View(Slice slice) const { return {texts_.data() + slice.at, slice.size}; }

  bool Value(absl::string_view text, bool is_number) {
    stored_.push_back({key_, Store(text), is_number, depth_ > 1});
    return true;
  }

  bool Open(bool is_object) {
    if (nested_depth_ == 0 && is_object && (depth_ == 0 || (depth_ == 1 && View(key_) == "args"))) {
      ++depth_;
      return true;
    }
    if (nested_depth_++ == 0) {
      nested_.Clear();
      nested_writer_.Reset(nested_);
    }
    return depth_ + nested_depth_ <= kMaxJsonDepth &&
           (is_object ? nested_writer_.StartObject() : nested_writer_.StartArray());
  }

  bool Close(bool is_object) {
    if (nested_depth_ == 0) return depth_-- > 0;
    is_object ? nested_writer_.EndObject() : nested_writer_.EndArray();
    return --nested_depth_ > 0 || Value({nested_.GetString(), nested_.GetSize()}, false);
  }

  rapidjson::Reader reader_;
  int depth_ = 0;         // 1 among the object's own fields, and 2 among its arguments.
  int nested_depth_ = 0;  // Within a value that is kept as text.
  std::string texts_;
  Slice key_;
  std::vector<StoredField> stored_;
  std::vector<JsonField> fields_;
  std::vector<JsonField> args_;
  rapidjson::StringBuffer nested_;
  rapidjson::Writer<rapidjson::StringBuffer> nested_writer_{nested_};
};

JsonObjectParser::JsonObjectParser() : handler_(std::make_unique<Handler>()) {}
JsonObjectParser::~JsonObjectParser() = default;
JsonParseResult JsonObjectParser::Parse(const char* text) { return handler_->Parse(text); }
JsonFields JsonObjectParser::fields() const { return handler_->fields(); }
JsonFields JsonObjectParser::args() const { return handler_->args(); }

JsonParseResult CheckJsonValue(const char* text) {
  rapidjson::Reader reader;
  DepthLimiter limiter;
  return RunJsonReader(reader, text, limiter);
}

absl::string_view WithoutZeroFraction(absl::string_view number) {
  const size_t last = number.find_last_not_of('0');
  const bool has_it = last != absl::string_view::npos && last > 0 && number[last] == '.';
  return has_it ? number.substr(0, last) : number;
}

StatValue JsonField::ToStat() const {
  if (!is_number) return StatValue::Text(text);
  int64_t value = 0;
  return ParseDigits(text, value) ? StatValue::Int(value) : ParseStatValue(text);
}

std::optional<int64_t> ParseJsonInteger(absl::string_view text) {
  if (text.empty()) return std::nullopt;
  int64_t value = 0;
  const bool is_integer =
      ParseDigits(text, value) || absl::SimpleAtoi(WithoutZeroFraction(text), &value);
  return is_integer ? std::optional(value) : std::nullopt;
}

}  // namespace planetrace
