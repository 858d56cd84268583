#include <rapidjson/document.h>
#include <rapidjson/error/en.h>

#include <cmath>
#include <limits>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/session/message_json.h"
#include "proto/base/status.h"
#include "proto/base/text.h"

namespace planetrace {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

absl::string_view TextOfJson(const rapidjson::Value& json) {
  return {json.GetString(), json.GetStringLength()};
}

// A number may be written as text.
std::optional<double> DoubleOfJson(const rapidjson::Value& json) {
  if (json.IsNumber()) return json.GetDouble();
  double number = 0;
  if (json.IsString() && absl::SimpleAtod(TextOfJson(json), &number)) return number;
  return std::nullopt;
}

template <typename Integer>
std::optional<Integer> IntegerOfJson(const rapidjson::Value& json) {
  if (json.Is<Integer>()) return json.Get<Integer>();
  if (Integer exact = 0; json.IsString() && absl::SimpleAtoi(TextOfJson(json), &exact))
    return exact;
  const double number = DoubleOfJson(json).value_or(NAN);  // Such as 1e9.
  const double limit = std::ldexp(1.0, std::numeric_limits<Integer>::digits);
  const bool fits = number == std::trunc(number) && number < limit &&
                    number > (std::is_signed_v<Integer> ? -limit : -1);
  return fits ? std::optional(static_cast<Integer>(number)) : std::nullopt;
}

std::optional<bool> BoolOfJson(const rapidjson::Value& json) {
  if (json.IsBool()) return json.GetBool();
  if (json == "true" || json == "false") return json == "true";
  return std::nullopt;
}

absl::Status WrongValueOf(const FieldDescriptor* field, absl::string_view wanted) {
  return absl::InvalidArgumentError(absl::StrCat("its '", field->name(), "' is no ", wanted));
}

absl::Status ReadJsonObject(const rapidjson::Value& json, Message& message);

// Sets the field, or adds to it if it is a list.
absl::Status ReadJsonValue(const rapidjson::Value& json, const FieldDescriptor* field,
                           Message& message) {
  using google::protobuf::Reflection;
  const Reflection& in = *message.GetReflection();
  const auto put = [&](auto value, auto set, auto add) {
    if (!value) return WrongValueOf(field, field->type_name());
    (in.*(field->is_repeated() ? add : set))(&message, field, *std::move(value));
    return absl::OkStatus();
  };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return put(IntegerOfJson<int32_t>(json), &Reflection::SetInt32, &Reflection::AddInt32);
    case FieldDescriptor::CPPTYPE_UINT32:
      return put(IntegerOfJson<uint32_t>(json), &Reflection::SetUInt32, &Reflection::AddUInt32);
    case FieldDescriptor::CPPTYPE_INT64:
      return put(IntegerOfJson<int64_t>(json), &Reflection::SetInt64, &Reflection::AddInt64);
    case FieldDescriptor::CPPTYPE_UINT64:
      return put(IntegerOfJson<uint64_t>(json), &Reflection::SetUInt64, &Reflection::AddUInt64);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return put(DoubleOfJson(json), &Reflection::SetDouble, &Reflection::AddDouble);
    case FieldDescriptor::CPPTYPE_BOOL:
      return put(BoolOfJson(json), &Reflection::SetBool, &Reflection::AddBool);
    case FieldDescriptor::CPPTYPE_STRING:
      // An escape can spell half of a surrogate pair, which is no UTF-8.
      return put(json.IsString() ? std::optional(ValidUtf8(TextOfJson(json))) : std::nullopt,
                 &Reflection::SetString, &Reflection::AddString);
    case FieldDescriptor::CPPTYPE_MESSAGE:
      if (!json.IsObject()) return WrongValueOf(field, "object");
      return ReadJsonObject(json, field->is_repeated() ? *in.AddMessage(&message, field)
                                                       : *in.MutableMessage(&message, field));
    default:
      return WrongValueOf(field, "field that can be read");
  }
}

absl::Status ReadJsonField(const rapidjson::Value& json, const FieldDescriptor* field,
                           Message& message) {
  if (!field->is_repeated()) return ReadJsonValue(json, field, message);
  if (field->is_map()) {
    if (!json.IsObject()) return WrongValueOf(field, "object");
    for (const auto& member : json.GetObject()) {
      Message& entry = *message.GetReflection()->AddMessage(&message, field);
      RETURN_IF_ERROR(ReadJsonValue(member.name, field->message_type()->map_key(), entry));
      RETURN_IF_ERROR(ReadJsonValue(member.value, field->message_type()->map_value(), entry));
    }
    return absl::OkStatus();
  }
  if (!json.IsArray()) return WrongValueOf(field, "list");
  for (const rapidjson::Value& item : json.GetArray()) {
    if (!item.IsNull()) RETURN_IF_ERROR(ReadJsonValue(item, field, message));
  }
  return absl::OkStatus();
}

absl::Status ReadJsonObject(const rapidjson::Value& json, Message& message) {
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  for (const auto& member : json.GetObject()) {
    const std::string key(TextOfJson(member.name));
    const FieldDescriptor* field = type.FindFieldByName(key);
    if (field == nullptr) field = type.FindFieldByCamelcaseName(key);
    if (field == nullptr || member.value.IsNull()) continue;
    RETURN_IF_ERROR(ReadJsonField(member.value, field, message));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status FromJson(absl::string_view json, google::protobuf::Message& message) {
  // Iteratively, so that deep nesting cannot overflow the stack.
  constexpr unsigned kFlags = rapidjson::kParseIterativeFlag | rapidjson::kParseTrailingCommasFlag |
                              rapidjson::kParseValidateEncodingFlag |
                              rapidjson::kParseFullPrecisionFlag;
  rapidjson::Document document;
  if (document.Parse<kFlags>(json.data(), json.size()).HasParseError()) {
    return absl::InvalidArgumentError(absl::StrCat("at byte ", document.GetErrorOffset(), ": ",
                                                   GetParseError_En(document.GetParseError())));
  }
  if (!document.IsObject()) return absl::InvalidArgumentError("it is no JSON object");
  return ReadJsonObject(document, message);
}

}  // namespace planetrace
