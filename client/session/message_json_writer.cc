#include <rapidjson/prettywriter.h>
#include <rapidjson/stringbuffer.h>
#include <utf8.h>

#include <charconv>
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/session/message_json.h"
#include "proto/base/text.h"

namespace planetrace {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// Control characters, and those that are invisible or turn the text around. `ps --json` prints
// other people's command lines to a terminal.
bool NeedsEscape(uint32_t code) {
  return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x200b && code <= 0x200f) ||
         (code >= 0x2028 && code <= 0x202e) || (code >= 0x2060 && code <= 0x206f) || code == 0xfeff;
}

class MessageWriter {
 public:
  MessageWriter() { writer_.SetIndent(' ', 1); }

  std::string Write(const Message& message) {
    WriteMessage(message);
    return absl::StrCat(absl::string_view(buffer_.GetString(), buffer_.GetSize()), "\n");
  }

 private:
  void WriteText(const std::string& text) {
    const auto is_plain = [](char c) { return c >= 0x20 && c < 0x7f; };
    if (std::ranges::all_of(text, is_plain)) {
      writer_.String(text.data(), text.size());
      return;
    }
    const std::string valid = ValidUtf8(text);
    std::string quoted = "\"";
    for (auto at = valid.begin(); at != valid.end();) {
      const uint32_t code = utf8::unchecked::next(at);
      if (code == '\n') {
        quoted += "\\n";
      } else if (NeedsEscape(code)) {
        absl::StrAppendFormat(&quoted, "\\u%04x", code);
      } else {
        if (code == '"' || code == '\\') quoted += '\\';
        utf8::unchecked::append(code, std::back_inserter(quoted));
      }
    }
    quoted += '"';
    writer_.RawValue(quoted.data(), quoted.size(), rapidjson::kStringType);
  }

  void WriteDouble(double number) {
    if (std::isnan(number)) return WriteText("NaN");
    if (std::isinf(number)) return WriteText(number > 0 ? "Infinity" : "-Infinity");
    char digits[32];
    const char* end = std::to_chars(digits, std::end(digits), number).ptr;
    writer_.RawValue(digits, end - digits, rapidjson::kNumberType);
  }

  // `index` is -1 for a field that is no list.
  void WriteValue(const Message& message, const FieldDescriptor* field, int index) {
    using google::protobuf::Reflection;
    const Reflection& in = *message.GetReflection();
    const auto get = [&](auto single, auto repeated) {
      return index < 0 ? (in.*single)(message, field) : (in.*repeated)(message, field, index);
    };
    switch (field->cpp_type()) {
      case FieldDescriptor::CPPTYPE_INT32:
        writer_.Int(get(&Reflection::GetInt32, &Reflection::GetRepeatedInt32));
        return;
      case FieldDescriptor::CPPTYPE_UINT32:
        writer_.Uint(get(&Reflection::GetUInt32, &Reflection::GetRepeatedUInt32));
        return;
      case FieldDescriptor::CPPTYPE_BOOL:
        writer_.Bool(get(&Reflection::GetBool, &Reflection::GetRepeatedBool));
        return;
      case FieldDescriptor::CPPTYPE_INT64:
        return WriteText(absl::StrCat(get(&Reflection::GetInt64, &Reflection::GetRepeatedInt64)));
      case FieldDescriptor::CPPTYPE_UINT64:
        return WriteText(absl::StrCat(get(&Reflection::GetUInt64, &Reflection::GetRepeatedUInt64)));
      case FieldDescriptor::CPPTYPE_DOUBLE:
        return WriteDouble(get(&Reflection::GetDouble, &Reflection::GetRepeatedDouble));
      case FieldDescriptor::CPPTYPE_STRING:
        return WriteText(get(&Reflection::GetString, &Reflection::GetRepeatedString));
      case FieldDescriptor::CPPTYPE_MESSAGE:
        return WriteMessage(index < 0 ? in.GetMessage(message, field)
                                      : in.GetRepeatedMessage(message, field, index));
      default:  // A test fails if session.proto gets a field of another type.
        writer_.Null();
    }
  }

  void WriteMap(const Message& message, const FieldDescriptor* field) {
    const google::protobuf::Reflection& in = *message.GetReflection();
    std::map<std::string, const Message*> entries;
    for (int i = 0; i < in.FieldSize(message, field); ++i) {
      const Message& entry = in.GetRepeatedMessage(message, field, i);
      entries[entry.GetReflection()->GetString(entry, field->message_type()->map_key())] = &entry;
    }
    writer_.StartObject();
    for (const auto& [key, entry] : entries) {
      WriteText(key);
      WriteValue(*entry, field->message_type()->map_value(), -1);
    }
    writer_.EndObject();
  }

  void WriteMessage(const Message& message) {
    const google::protobuf::Reflection& in = *message.GetReflection();
    const google::protobuf::Descriptor& type = *message.GetDescriptor();
    writer_.StartObject();
    for (int i = 0; i < type.field_count(); ++i) {
      const FieldDescriptor* field = type.field(i);
      if (field->has_presence() && !in.HasField(message, field)) continue;
      writer_.Key(field->name().data(), field->name().size());
      if (field->is_map()) {
        WriteMap(message, field);
      } else if (field->is_repeated()) {
        writer_.StartArray();
        for (int at = 0; at < in.FieldSize(message, field); ++at) WriteValue(message, field, at);
        writer_.EndArray();
      } else {
        WriteValue(message, field, -1);
      }
    }
    writer_.EndObject();
  }

  rapidjson::StringBuffer buffer_;
  rapidjson::PrettyWriter<rapidjson::StringBuffer> writer_{buffer_};
};

}  // namespace

std::string ToJson(const google::protobuf::Message& message) {
  return MessageWriter().Write(message);
}

}  // namespace planetrace
