// Writes JSON by keys, lists and objects. Any bytes make valid text, and any double a valid number.
#pragma once

#include <rapidjson/stringbuffer.h>
#include <rapidjson/writer.h>

#include <cmath>
#include <string>

#include "client/report/formats.h"
#include "proto/base/text.h"

namespace planetrace::report {

class JsonWriter {
 public:
  // Longer texts are abridged.
  explicit JsonWriter(size_t max_text_bytes) : max_text_bytes_(max_text_bytes), writer_(buffer_) {
    writer_.SetMaxDecimalPlaces(6);
  }

  // A text in a key's place is a key.
  void Put(const std::string& text) {
    const std::string valid = ValidUtf8(Abridge(text, max_text_bytes_));
    writer_.String(valid.data(), valid.size());
  }
  void Put(double number) {
    if (!std::isfinite(number)) {
      writer_.Null();
    } else if (number == std::round(number) && std::abs(number) < 0x1p63) {
      writer_.Int64(static_cast<int64_t>(number));
    } else {
      writer_.Double(number);
    }
  }
  template <typename Value>
  void Put(const char* key, const Value& value) {
    writer_.Key(key);
    Put(value);
  }
  template <typename Items, typename WriteItem>
  void List(const char* key, const Items& items, WriteItem&& write) {
    writer_.Key(key);
    writer_.StartArray();
    for (const auto& item : items) write(item);
    writer_.EndArray();
  }
  template <typename Items>
  void List(const char* key, const Items& items) {
    List(key, items, [&](const auto& item) { Put(item); });
  }
  template <typename WriteMembers>
  void Object(WriteMembers&& write) {
    writer_.StartObject();
    write();
    writer_.EndObject();
  }
  template <typename WriteMembers>
  void Object(const char* key, WriteMembers&& write) {
    writer_.Key(key);
    Object(write);
  }
  // A list with an object for each item.
  template <typename Items, typename WriteMembers>
  void Objects(const char* key, const Items& items, WriteMembers&& write) {
    List(key, items, [&](const auto& item) { Object([&] { write(item); }); });
  }
  // A list of numbers, as an item of another list.
  template <typename... Numbers>
  void Tuple(Numbers... numbers) {
    writer_.StartArray();
    (Put(static_cast<double>(numbers)), ...);
    writer_.EndArray();
  }

  // What has been written since the last call.
  std::string Take() {
    std::string text(buffer_.GetString(), buffer_.GetSize());
    buffer_.Clear();
    return text;
  }

 protected:
  const size_t max_text_bytes_;
  rapidjson::StringBuffer buffer_;
  rapidjson::Writer<rapidjson::StringBuffer> writer_;
};

}  // namespace planetrace::report
